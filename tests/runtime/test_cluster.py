"""A real Dask scheduler and two worker processes, on loopback."""

import ipaddress
import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import dask
import distributed
import polars as pl
import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed.comm import utils as comm_utils

import pipeline
from pipeline.estimation import tree
from pipeline.methods.topdown import budget
from pipeline.readers import records, remote
from pipeline.readers.records import RecordReader
from pipeline.runtime import cluster
from pipeline.runtime.workers import Resources, start_workers
from tests.methods.adaptive.cases import create_config, run_release
from tests.samples import read_all_tables

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
LOOPBACK["worker_dashboard_address"] = "127.0.0.1:0"
NO_SPILLING = {"distributed.worker.memory.target": False, "distributed.worker.memory.spill": False}


@pytest.fixture(scope="module", autouse=True)
def disable_spilling():
    with dask.config.set(NO_SPILLING):
        yield


@pytest.fixture(scope="module")
def two_worker_cluster():
    with distributed.LocalCluster(n_workers=2, **LOOPBACK) as local_cluster:
        yield local_cluster


def test_adaptive_tables_equal_a_local_run(two_worker_cluster, tmp_path):
    expected = run_release(create_config(), tmp_path / "local").manifest["checksums"]
    release = run_release(create_config(), tmp_path / "cluster", scheduler=two_worker_cluster.scheduler_address)
    assert release.manifest["checksums"] == expected


def test_tables_equal_a_local_run_even_if_a_worker_is_killed(two_worker_cluster, town, monkeypatch):
    monkeypatch.setattr(tree, "MAX_BATCH_VALUES", 1)
    address, expected = two_worker_cluster.scheduler_address, town.run("local").manifest["checksums"]
    assert town.run("cluster", scheduler=address).manifest["checksums"] == expected
    estimated = pipeline.estimate(town.directory / "cluster", town.directory / "estimated", scheduler=address)
    assert estimated.manifest["checksums"] == expected

    worker_process, batch_class = psutil.Process(two_worker_cluster.workers[0].pid), tree.Batch

    def kill_worker_at_block_level(read_likelihood, starts, *arguments):
        if starts[-1] == 6 and worker_process.is_running():
            worker_process.kill()
        return batch_class(read_likelihood, starts, *arguments)

    monkeypatch.setattr(tree, "Batch", kill_worker_at_block_level)
    assert town.run("killed", scheduler=address).manifest["checksums"] == expected
    assert not worker_process.is_running()


def test_cells_on_demand_equal_a_local_run(two_worker_cluster, town, monkeypatch):
    monkeypatch.setattr(budget, "MAX_WHOLE_CELLS", 4)
    town.replace_text("config.toml", 'rho = "1"', 'rho = "1"\nestimator = "entropic"')
    address, expected = two_worker_cluster.scheduler_address, town.run("local").manifest["checksums"]
    assert "measurements/cells/state.parquet" in expected
    assert town.run("cluster", scheduler=address).manifest["checksums"] == expected
    estimated = pipeline.estimate(town.directory / "cluster", town.directory / "estimated", scheduler=address)
    assert estimated.manifest["checksums"] == expected


def test_workers_encode_and_parse_every_table(two_worker_cluster, town, monkeypatch):
    function_names, task_class = [], cluster.OpaqueTask

    def record_task(task):
        function_names.append(task.func.__name__)
        return task_class(task)

    monkeypatch.setattr(cluster, "OpaqueTask", record_task)
    monkeypatch.chdir(town.directory)  # the workers have another working directory
    release = pipeline.run(town.config, "relative", seed=1, scheduler=two_worker_cluster.scheduler_address)
    file_count = len(release.table_names) + 1  # with the exact invariant
    assert function_names.count("_encode_partition") == function_names.count("_parse_partition") == file_count


@pytest.fixture
def parquet_town(town, monkeypatch):
    """The town with its records shuffled in a Parquet file of several ranges."""
    monkeypatch.setattr(remote, "BATCH_ROWS", len(town.persons) // 3)
    monkeypatch.chdir(town.directory)  # the workers have another working directory
    town.persons.sample(fraction=1, shuffle=True, seed=0).write_parquet("persons.parquet")
    town.replace_text("config.toml", "persons.csv", "persons.parquet")
    return town


def test_workers_parse_a_parquet_input(two_worker_cluster, parquet_town, monkeypatch):
    expected = parquet_town.run("local").manifest["checksums"]
    monkeypatch.delattr(RecordReader, "_parse_batch")
    release = pipeline.run("config.toml", "cluster", seed=1, scheduler=two_worker_cluster.scheduler_address)
    assert release.manifest["checksums"] == expected


def test_a_worker_does_not_parse_another_version_of_the_input(two_worker_cluster, parquet_town, monkeypatch):
    results, parse_ranges = [], remote.parse_ranges
    monkeypatch.setattr(remote, "_stat_files", lambda source: [(0, 0)])  # only in this process
    monkeypatch.setattr(records, "parse_ranges", lambda *arguments: results.extend(parse_ranges(*arguments)) or results)
    release = parquet_town.run("cluster", scheduler=two_worker_cluster.scheduler_address)
    assert set(results) == {None}
    assert release.manifest["checksums"] == parquet_town.run("local").manifest["checksums"]


@pytest.mark.parametrize("column_index", [0, 1])
def test_an_invalid_row_is_located_and_not_logged_by_a_worker(two_worker_cluster, parquet_town, column_index):
    persons = parquet_town.persons.cast(pl.String)
    persons[7, column_index] = "unlisted-code"
    persons.write_parquet("persons.parquet")
    with pytest.raises(pipeline.InputError, match=f"row 8, column {persons.columns[column_index]}: 'unlisted-code'"):
        parquet_town.run(scheduler=two_worker_cluster.scheduler_address)
    with distributed.Client(two_worker_cluster) as client:
        assert "unlisted-code" not in str(client.get_worker_logs())


def test_study_equals_a_local_study(two_worker_cluster, town):
    study = {"replicates": 2, "sample": 0, "scenario": [{"name": "a", "config": town.config}]}
    rows = pipeline.compare(study, town.directory / "a", seed=0, scheduler=two_worker_cluster.scheduler_address).rows
    assert rows.equals(pipeline.compare(study, town.directory / "b", seed=0).rows)


def test_failed_task_does_not_log_its_arguments(two_worker_cluster, tmp_path):
    resources = Resources(scheduler=two_worker_cluster.scheduler_address)
    with start_workers(resources, True, tmp_path) as workers, pytest.raises(ZeroDivisionError):
        list(workers.run_tasks([partial(divmod, 987654321, 0)]))
    with distributed.Client(two_worker_cluster) as client:
        logs = str(client.get_worker_logs())
    assert ("ZeroDivisionError" in logs, "987654321" in logs) == (True, False)


def test_unusable_cluster_is_rejected_before_the_budget_is_spent(two_worker_cluster, town, monkeypatch):
    address = two_worker_cluster.scheduler_address
    with monkeypatch.context() as patch, pytest.raises(pipeline.InputError, match="needs tallyveil 99"):
        patch.setattr(cluster, "__version__", "99")
        town.run(seed=None, scheduler=address)
    with monkeypatch.context() as patch, pytest.raises(pipeline.InputError, match="on the network without TLS"):
        patch.setattr(distributed.Client, "nthreads", lambda _: {"tcp://worker.invalid:4000": 1})
        town.run(seed=None, scheduler=address)
    with (
        pytest.raises(pipeline.InputError, match="cannot see"),
        cluster.connect_cluster(address, town.directory / "absent"),
    ):
        pass
    assert (len(pipeline.spending()), town.output_directory.exists()) == (0, False)


def test_tls_cluster_requires_client_certificates(town, tmp_path):
    security = distributed.Security.temporary()
    for name, text in (("cert", security.tls_ca_file), ("key", security.tls_client_key)):
        (tmp_path / name).write_text(text)
    files = {"ca-file": "cert", "client.cert": "cert", "client.key": "key"}
    with distributed.LocalCluster(
        n_workers=1, security=security, processes=False, protocol="tls", **LOOPBACK
    ) as local_cluster:
        with pytest.raises(pipeline.InputError, match="ca-file"):
            town.run(scheduler=local_cluster.scheduler_address)
        with dask.config.set({f"distributed.comm.tls.{key}": str(tmp_path / name) for key, name in files.items()}):
            assert read_all_tables(town.run(scheduler=local_cluster.scheduler_address)) == read_all_tables(
                town.run("local")
            )


def write_certificates(directory, node_name):
    """Write ca.pem, and a certificate and key for `node` and `client`. `node_name` is the node's subjectAltName."""
    keys = {role: ec.generate_private_key(ec.SECP256R1()) for role in ("ca", "node", "client")}
    names = {role: x509.Name.from_rfc4514_string(f"CN={role}") for role in keys}
    now = datetime.now(UTC)
    for serial_number, (role, key) in enumerate(keys.items(), start=1):
        builder = x509.CertificateBuilder(
            issuer_name=names["ca"],
            subject_name=names[role],
            public_key=key.public_key(),
            serial_number=serial_number,
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(days=1),
        ).add_extension(x509.BasicConstraints(ca=role == "ca", path_length=None), critical=True)
        if role == "node":
            builder = builder.add_extension(x509.SubjectAlternativeName([node_name]), critical=False)
        encoding = serialization.Encoding.PEM
        (directory / f"{role}.pem").write_bytes(builder.sign(keys["ca"], hashes.SHA256()).public_bytes(encoding))
        (directory / f"{role}.key").write_bytes(
            key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )


def configure_tls(directory):
    file_names = {"ca-file": "ca.pem", "client.cert": "client.pem", "client.key": "client.key"}
    for role in ("scheduler", "worker"):
        file_names |= {f"{role}.cert": "node.pem", f"{role}.key": "node.key"}
    return dask.config.set({f"distributed.comm.tls.{key}": str(directory / name) for key, name in file_names.items()})


def test_certificate_for_another_host_is_rejected(town, tmp_path):
    write_certificates(tmp_path, x509.DNSName("other.invalid"))
    with (
        configure_tls(tmp_path),
        distributed.LocalCluster(
            n_workers=1,
            security=distributed.Security(require_encryption=True),
            processes=False,
            protocol="tls",
            **LOOPBACK,
        ) as local_cluster,
        pytest.raises(pipeline.InputError, match=r"mismatch.* 127\.0\.0\.1 in its subjectAltName"),
    ):
        town.run(seed=None, scheduler=local_cluster.scheduler_address)
    assert (len(pipeline.spending()), town.output_directory.exists()) == (0, False)


@pytest.mark.parametrize("setting", NO_SPILLING)
def test_worker_that_can_spill_is_rejected(town, setting):
    with (
        dask.config.set({setting: 0.6}),
        distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp", **LOOPBACK) as local_cluster,
        pytest.raises(pipeline.InputError, match="can spill"),
    ):
        town.run(seed=None, scheduler=local_cluster.scheduler_address)
    assert (len(pipeline.spending()), town.output_directory.exists()) == (0, False)


@pytest.mark.parametrize("role", ["scheduler", "worker"])
def test_dashboard_on_all_interfaces_is_rejected(town, monkeypatch, role):
    """The server listens on loopback; only the address that it reports is replaced."""
    with distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp", **LOOPBACK) as local_cluster:
        node = local_cluster.scheduler if role == "scheduler" else local_cluster.workers[0]
        get_addresses = comm_utils.get_tcp_server_addresses
        monkeypatch.setattr(
            comm_utils,
            "get_tcp_server_addresses",
            lambda server: [("0.0.0.0", 8787)] if server is node.http_server else get_addresses(server),
        )
        with pytest.raises(pipeline.InputError, match=f"{node.address} serves .* --dashboard-address"):
            town.run(seed=None, scheduler=local_cluster.scheduler_address)
    assert (len(pipeline.spending()), town.output_directory.exists()) == (0, False)


def test_documented_commands_start_an_accepted_cluster(tmp_path):
    write_certificates(tmp_path, x509.IPAddress(ipaddress.ip_address("127.0.0.1")))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    page = (Path(__file__).parents[2] / "docs/how-to/production.md").read_text().replace("\\\n", "")
    for documented, actual in {"HOST:8786": f"127.0.0.1:{port}", ":8787": ":0", "workers auto": "workers 1"}.items():
        page = page.replace(documented, actual)
    environment = os.environ | dict(re.findall(r"(DASK_\w+)=(\S+)", page))
    scheduler_command, worker_command = re.findall(r"^dask .*", page, re.MULTILINE)
    with ExitStack() as stack:
        for command in (f"{scheduler_command} --port {port}", f"{worker_command} --no-nanny"):
            assert "--dashboard-address 127.0.0.1:0" in command
            arguments = [sys.executable, "-m", *shlex.split(command), "--host", "127.0.0.1"]
            process = stack.enter_context(subprocess.Popen(arguments, cwd=tmp_path, env=environment))
            stack.callback(process.kill)
        with (
            configure_tls(tmp_path),
            cluster.connect_cluster(f"tls://127.0.0.1:{port}", tmp_path) as (executor, thread_count),
        ):
            assert (executor.submit(divmod, 7, 2).result(), thread_count) == ((3, 1), 1)


@pytest.mark.parametrize(
    "address",
    [
        *("tcp://scheduler.invalid:8786", "scheduler.invalid:8786", "tcp://localhost.invalid:1", "tcp://0.0.0.0:8786"),
        *(
            "ws://127.0.0.1:8786",
            "tcp://scheduler.invalid:1@127.0.0.1:8786",
            "tcp://127.0.0.1:1/scheduler.invalid:2",
            "",
        ),
    ],
)
def test_non_loopback_address_requires_tls(town, cli, monkeypatch, address):
    monkeypatch.setattr(distributed, "Client", None)  # prevents any connection attempt
    exit_status, output = cli("run", town.config, "--out", town.output_directory, "--scheduler", address)
    assert (exit_status, "tls://" in output, town.output_directory.exists()) == (2, True, False)
