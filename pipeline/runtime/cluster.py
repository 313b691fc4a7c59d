"""Runs tasks on a Dask cluster. Tasks contain keys and true counts, so they leave this machine only under TLS."""

import ipaddress
import ssl
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from threadpoolctl import threadpool_limits
lazy import distributed
lazy from distributed.comm.core import FatalCommClosedError

from pipeline.errors import InputError
from pipeline.version import __version__

_TIMEOUT_SECONDS = 30


def validate_address(address: str) -> None:
    """Raise `InputError` unless `address` is a TLS or loopback address. No DNS query or connection is made."""
    if not _parse_host(address):
        raise InputError(f"scheduler: {address!r} is not an address such as tls://scheduler.example:8786")
    if not _is_tls_or_loopback(address):
        raise InputError(
            f"scheduler: {address} is not this machine's loopback address, and keys and true counts would cross the "
            "network unencrypted. Start the cluster with Dask's TLS, and give its tls:// address"
        )


@contextmanager
def connect_cluster(address: str, directory: Path) -> Iterator[tuple[Executor, int]]:
    """Yield an executor on the cluster at `address`, and its thread count. Workers need access to `directory`."""
    try:
        lost_task_errors = (distributed.KilledWorker, CancelledError)  # resolves the lazy import
    except ImportError:
        raise InputError("--scheduler needs Dask. Install it with: pip install 'tallyveil[cluster]'") from None
    validate_address(address)
    with _create_client(address) as client:
        try:
            client.wait_for_workers(1, _TIMEOUT_SECONDS)
        except TimeoutError:
            raise InputError(f"scheduler: {address} has no worker after {_TIMEOUT_SECONDS} s. Start one") from None
        thread_counts = client.nthreads()
        if unsafe := next((worker for worker in thread_counts if not _is_tls_or_loopback(worker)), None):
            raise InputError(f"scheduler: its worker {unsafe} is on the network without TLS. Remove it, or use TLS")
        inspect_node = _create_node_inspector()
        for worker, status in client.run(inspect_node, str(directory.absolute())).items():
            _validate_worker(worker, status, directory)
        _validate_http_hosts(address, client.run_on_scheduler(inspect_node, str(directory.absolute()))["http_hosts"])
        # Restricted by host: a restarted worker still gets tasks, and a host that joins without validation gets none.
        executor = client.get_executor(pure=False, workers=sorted(set(map(_parse_host, thread_counts))))
        try:
            yield executor, sum(thread_counts.values())
        except lost_task_errors:
            raise ChildProcessError("the cluster lost its scheduler, or one task's workers died repeatedly") from None
        finally:
            executor.shutdown(wait=False)


def _create_client(address: str) -> Any:
    """Connect a Dask client to the scheduler at `address`. Under TLS, verify the host name in its certificate."""
    dask_security: Any = distributed.Security

    class HostVerifyingSecurity(dask_security):  # type: ignore[misc]
        """Dask's default accepts any certificate that the CA has signed, for any host."""

        def get_connection_args(self, role: str) -> dict[str, Any]:
            """Return Dask's connection arguments for `role`, with host name verification under TLS."""
            arguments: dict[str, Any] = super().get_connection_args(role)
            # A client whose certificate is the CA's trusts only holders of its own key, whatever their host names.
            if self.require_encryption and self.tls_ca_file != self.tls_client_cert:
                arguments["ssl_context"].check_hostname = True
                arguments["server_hostname"] = _parse_host(address)
            return arguments

    security = HostVerifyingSecurity(require_encryption=address.startswith("tls://"))
    if security.require_encryption and not (security.tls_ca_file and security.tls_client_cert):
        raise InputError("scheduler: set distributed.comm.tls.ca-file, .client.cert and .client.key in Dask's config")
    try:
        return distributed.Client(
            address, security=security, timeout=_TIMEOUT_SECONDS, set_as_default=False, direct_to_workers=False
        )
    except FatalCommClosedError as error:
        if not isinstance(error.__cause__, ssl.SSLCertVerificationError):
            raise
        raise InputError(
            f"scheduler: the certificate of {address} was rejected: {error.__cause__.verify_message.rstrip('.')}. "
            f"Issue one from the CA in distributed.comm.tls.ca-file, with {_parse_host(address)} in its subjectAltName"
        ) from None


def _validate_worker(address: str, status: dict[str, Any], output_directory: Path) -> None:
    if status["version"] != __version__:
        raise InputError(f"scheduler: its worker {address} needs tallyveil {__version__}. Install that there")
    if not status["can_read_directory"]:
        raise InputError(f"scheduler: its worker {address} cannot see {output_directory}. Use a shared file system")
    if status["can_spill"]:
        raise InputError(
            f"scheduler: its worker {address} can spill confidential task data to its local disk. Start it with "
            "DASK_DISTRIBUTED__WORKER__MEMORY__TARGET=False and DASK_DISTRIBUTED__WORKER__MEMORY__SPILL=False"
        )
    _validate_http_hosts(address, status["http_hosts"])


def _validate_http_hosts(address: str, http_hosts: list[str]) -> None:
    for host in http_hosts:
        if not ipaddress.ip_address(host).is_loopback:
            cause = f"the Dask process at {address} serves its dashboard and logs on {host}, without authentication"
            raise InputError(f"scheduler: {cause}. Start it with --dashboard-address 127.0.0.1:0")


class OpaqueTask:
    """Wraps a task to hide its arguments, which Dask logs if the task fails."""

    def __init__(self, task: Callable[[], Any]) -> None:
        self._task = task

    def __call__(self) -> Any:
        """Run the task, with numerical libraries limited to one thread."""
        _limit_library_threads()
        return self._task()


@cache
def _limit_library_threads() -> None:
    import scipy.linalg  # noqa: F401  (the limit applies only to libraries that are loaded)

    threadpool_limits(1)


def _create_node_inspector() -> Callable[..., dict[str, Any]]:
    """Return a function for a worker or scheduler. It is pickled by value, as the node may not have this package."""

    def inspect_node(directory: str, dask_worker: Any) -> dict[str, Any]:
        import importlib.metadata
        import os

        from distributed.comm.utils import get_tcp_server_addresses

        node = dask_worker  # Dask passes the scheduler under this name too
        versions = [package.version for package in importlib.metadata.distributions(name="tallyveil")]
        return {
            "version": versions[0] if versions else None,
            "can_read_directory": os.access(directory, os.R_OK | os.X_OK),
            "can_spill": not isinstance(getattr(node, "data", {}), dict),
            "http_hosts": [address[0] for address in get_tcp_server_addresses(node.http_server)],
        }

    return inspect_node


def _parse_host(address: str) -> str:
    """Return the host of `address`, or "" unless it has the form `[tcp://|tls://]host:port`."""
    try:
        parts = urlsplit(address if "://" in address else f"tcp://{address}")
        is_valid = parts.scheme in ("tcp", "tls") and parts.port and "@" not in parts.netloc and not parts.path
    except ValueError:
        return ""
    return (parts.hostname or "") if is_valid and not parts.query + parts.fragment else ""


def _is_tls_or_loopback(address: str) -> bool:
    host = _parse_host(address)
    try:
        return address.startswith("tls://") or host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
