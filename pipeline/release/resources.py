"""The memory and the disk that a run will need, roughly. The rates come from runs of 1 to 331 million persons."""

import math
from dataclasses import replace

from pipeline.errors import InputError
from pipeline.model.records import Records
from pipeline.release.inputs import ReleaseInputs
from pipeline.runtime.workers import Resources
from pipeline.storage.directory import can_map_records

GIB = 2**30
_PROCESS_BYTES, _WORKER_BYTES = 0.4 * GIB, 0.25 * GIB  # the libraries, and the compiled loops
_BATCH_BYTES = 0.35 * GIB  # what a thread holds of a file that it reads or writes
_BYTES_PER_LEAF, _BYTES_PER_ROW, _DISK_BYTES_PER_ROW = 200, 24, 3
_RECORD_COPIES = 2


class ResourceEstimate:
    """Estimated bytes. `base_memory` is that of a run with no worker process."""

    def __init__(self, inputs: ReleaseInputs, records: Records | None) -> None:
        """Estimate the resources of a run. Without `records`, only the part that follows from the design."""
        design, sizes = inputs.design, [step.estimate_resources() for step in inputs.steps.all_steps]
        record_bytes = sum(array.nbytes for array in records.arrays.values()) if records else 0
        record_bytes += int(records.rows.frame.estimated_size()) if records and records.rows else 0
        properties = inputs.steps.properties
        is_dense = properties.threshold > 0 or not properties.non_negative
        record_count, row_counts = len(records or ()), []
        for table in design.tables:
            max_level_rows = math.inf if table.zeros or is_dense else record_count
            row_counts.append(sum(min(len(level) * table.size, max_level_rows) for level in table.levels))
        max_row_count = max(row_counts) if is_dense else min(max(row_counts), 1.3 * record_count)
        task_bytes = sum(size.memory_per_worker for size in sizes)
        input_row_count = record_count
        if records and not inputs.config.sections.data.count:
            input_row_count = int(records.counts.sum())  # the reader merges equal rows
        batch_bytes = _BATCH_BYTES * min(1, max(*row_counts, input_row_count) / 10**6)
        leaf_bytes = _BYTES_PER_LEAF * len(design.hierarchy.finest)
        step_bytes = max(task_bytes + sum(size.memory for size in sizes), _BYTES_PER_ROW * max_row_count)
        copy_bytes = _RECORD_COPIES * record_bytes
        is_mapped = properties.guarantee and records and can_map_records(records)  # then evicted before the step
        data_bytes = max(copy_bytes, step_bytes) if is_mapped else copy_bytes + step_bytes
        self.base_memory = _PROCESS_BYTES + batch_bytes + leaf_bytes + data_bytes
        self.memory_per_worker = _WORKER_BYTES + task_bytes if task_bytes else 0
        self.memory_per_thread = batch_bytes
        output = design.sections.output
        person_count = int(records.counts.sum()) * output.microdata if records else 0
        disk = 2 * record_bytes + (_DISK_BYTES_PER_ROW + 40 * output.csv) * (sum(row_counts) + person_count)
        self.disk = disk + sum(size.disk for size in sizes)

    def get_peak_memory(self, resources: Resources) -> float:
        """Return the peak bytes of all local processes under `resources`."""
        processes = resources.core_count if resources.core_count > 1 and not resources.scheduler else 0
        thread_bytes = (resources.thread_count - 1) * self.memory_per_thread
        return self.base_memory + max(processes * self.memory_per_worker, thread_bytes)

    def limit_workers(self, resources: Resources) -> Resources:
        """Return `resources` with as many of its workers as its memory limit allows, or raise `InputError`."""
        if resources.memory is None or self.get_peak_memory(resources) <= resources.memory:
            return resources
        for workers in reversed(range(1, resources.core_count)):
            if self.get_peak_memory(reduced := replace(resources, workers=workers)) <= resources.memory:
                return reduced
        raise InputError(
            f"this run needs about {format_bytes(self.base_memory)} or more even with one worker, and --memory allows "
            f"{format_bytes(resources.memory)}. Allow more, or release each region separately"
        )


def format_bytes(byte_count: float) -> str:
    """Return `byte_count` in GiB or MiB."""
    return f"{byte_count / GIB:,.1f} GiB" if byte_count >= GIB else f"{max(byte_count / 2**20, 1):,.0f} MiB"
