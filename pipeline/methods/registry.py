"""The registry of protection methods. A new method needs one entry in `METHODS`."""

from pkgutil import resolve_name

from pipeline.errors import InputError, suggest_name
from pipeline.methods.tabulate import Tabulate
from pipeline.steps.protocols import Step, TableStep

# Import paths, not classes, so that a run imports only the methods that it uses.
METHODS = {
    "topdown": "pipeline.methods.topdown.step:TopDown",
    "swap": "pipeline.methods.swap.step:Swap",
    "recode": "pipeline.methods.microdata.recode:Recode",
    "sample": "pipeline.methods.microdata.sample:Sample",
    "amount_noise": "pipeline.methods.microdata.amount_noise:AmountNoise",
    "permanent_noise": "pipeline.methods.microdata.permanent_noise:PermanentNoise",
    "split_sample": "pipeline.methods.microdata.split_sample:SplitSample",
    "pram": "pipeline.methods.microdata.pram:Pram",
    "k_anonymity": "pipeline.methods.microdata.k_anonymity:KAnonymity",
    "synthesise": "pipeline.methods.microdata.synthesise:Synthesise",
    "tabulate": "pipeline.methods.tabulate:Tabulate",
    "cellkey": "pipeline.methods.cellkey.step:CellKey",
    "suppress": "pipeline.methods.suppress.step:Suppress",
    "coarsen": "pipeline.methods.coarsen.step:Coarsen",
    "random_round": "pipeline.methods.random_round:RandomRound",
    "controlled_round": "pipeline.methods.controlled_round:ControlledRound",
    "small_count_round": "pipeline.methods.small_count_round.step:SmallCountRound",
    "nearest_round": "pipeline.methods.baselines:NearestRound",
    "suppress_1980": "pipeline.methods.baselines:Suppress1980",
    "noise": "pipeline.methods.noise:Noise",
}
EXTERNAL_METHOD = "nmf"  # the method of a release estimated from another system's measurements


def get_step_class(method: str) -> type[Step]:
    """Import and return the class of `method`, or raise `InputError` if it is not in `METHODS`."""
    if method not in METHODS:
        raise InputError(f"there is no method {method!r}. {suggest_name(method, METHODS)}")
    step_type: type[Step] = resolve_name(METHODS[method])
    return step_type


def get_table_step_class(last_method: str) -> type[TableStep]:
    """Return the class that made the tables of a release whose last step is `last_method`."""
    if last_method == EXTERNAL_METHOD:
        return Tabulate
    step_type = get_step_class(last_method)
    return step_type if issubclass(step_type, TableStep) else Tabulate
