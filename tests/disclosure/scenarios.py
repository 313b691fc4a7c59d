"""Random small datasets and configs, for each method without a formal guarantee."""

from dataclasses import dataclass, field, replace
from itertools import product
from random import Random

import polars as pl

import pipeline

CATEGORIES = {"age": ["a1", "a2", "a3", "a4"], "sex": ["f", "m"], "status": ["s1", "s2", "rare"]}
AGE_GROUPINGS = {
    "age_first": {"first": ["a1"], "later": ["a2", "a3", "a4"]},
    "age_half": {"low": ["a1", "a2"], "high": ["a3", "a4"]},
    "age_parity": {"odd": ["a1", "a3"], "even": ["a2", "a4"]},
}
SPINE_LEVELS = ["nation", "district", "block"]
LEVELS = [*SPINE_LEVELS, "town", "grid"]
HIDDEN = "hidden"
STRUCTURAL_ZERO = {"age": "a1", "status": "rare"}
OUTLIER = 500_000_000  # more than ten times the sum of all other amounts
TRACER_COPY_COUNT = 4
AMOUNT_METHODS = ["amount_noise", "permanent_noise", "split_sample"]
RECORD_METHODS = ["swap", "recode", "sample", *AMOUNT_METHODS, "pram", "k_anonymity", "synthesise", "tabulate"]
FACTOR_SETTINGS = {"amount": "income", "min_distortion": "0.1", "max_distortion": "0.25"}
TABLE_METHODS = ["cellkey", "suppress", "coarsen", "random_round", "controlled_round", "small_count_round"]


@dataclass
class Scenario:
    """The true records, the config, and what the config's steps claim to protect."""

    method: str
    locations: list[dict]  # each intersection of a block and a grid square, with its area at every level
    levels: list[str]
    persons: list[dict] = field(default_factory=list)
    tables: dict = field(default_factory=dict)
    steps: list[dict] = field(default_factory=list)
    public_use: list[str] = field(default_factory=list)
    has_structural_zero: bool = False
    has_hidden_category: bool = False
    randomised_columns: set[str] = field(default_factory=set)
    bounded_columns: set[str] = field(default_factory=set)  # attributes on which a step enforces a minimum count
    is_sampled: bool = False  # at a rate of at most 1/2
    threshold: int = 3  # counts from 1 to threshold - 1 are protected
    tracer_risks: dict = field(default_factory=dict)  # tracer value -> the (level, area) pairs where it is at risk

    @property
    def has_sums(self):
        return "magnitude" in self.steps[-1]

    def write_inputs(self, directory):
        """Write the input files into the new `directory`, and return the config as a mapping."""
        directory.mkdir()
        locations = pl.DataFrame(self.locations)
        pl.DataFrame(self.persons).drop("nation", "district", "town").write_csv(directory / "persons.csv")
        locations.select("district", "block", "town").unique(maintain_order=True).write_csv(directory / "blocks.csv")
        locations.select("grid").unique(maintain_order=True).write_csv(directory / "grid.csv")
        geography = {"path": directory / "blocks.csv", "levels": ["district", "block"]}
        if "town" in self.levels:
            geography["off_spine"] = ["town"]
        if "grid" in self.levels:
            geography["second"] = {"grid": {"path": directory / "grid.csv"}}
        attributes = {name: {"values": values} for name, values in CATEGORIES.items()}
        attributes["age"]["groupings"] = AGE_GROUPINGS
        if self.has_hidden_category:
            attributes = {name: settings | {"other": HIDDEN} for name, settings in attributes.items()}
        config = {
            "data": {"path": directory / "persons.csv"},
            "geography": geography,
            "attributes": attributes,
            "amounts": {"income": {}},
            "tables": dict(self.tables),
            "protect": self.steps,
            "output": {"public_use": self.public_use},
        }
        if self.method == "permanent_noise":
            if not (secret_path := directory.parent / "secret.json").exists():
                pipeline.create_noise_secret(secret_path, **FACTOR_SETTINGS)
            config["protect"] = [self.steps[0] | {"secret": secret_path}, *self.steps[1:]]
        if self.method == "swap":
            config["data"]["household"] = "household"
        if self.tracer_risks:
            attributes["tracer"] = {"values": ["none", *self.tracer_risks]}
            risk_levels = {level for areas in self.tracer_risks.values() for level, _ in areas}
            config["tables"]["tracer"] = {"query": "tracer", "levels": sorted(risk_levels)}
        if self.has_structural_zero:
            config["invariants"] = {"zero": [{"where": {name: [code] for name, code in STRUCTURAL_ZERO.items()}}]}
        return config


def draw_scenario(method, random: Random):
    """Draw a scenario that tests `method`. Some are safe to publish, and some are not."""
    levels = SPINE_LEVELS + [level for level in ("town", "grid") if random.random() < 0.5]
    scenario = Scenario(method, _draw_locations(random), levels)
    scenario.has_structural_zero = method in ("pram", "synthesise", "suppress", "coarsen") and random.random() < 0.35
    if method == "swap":
        _draw_households(scenario, random)
    else:
        _draw_persons(scenario, random, is_dense=method in RECORD_METHODS and random.random() < 0.65)
    _STEP_BUILDERS[method](scenario, random)
    if method in RECORD_METHODS and method != "tabulate":
        _draw_record_outputs(scenario, random)
    scenario.tables = _draw_tables(scenario, random, "table")
    return scenario


def draw_further_release(scenario, random: Random):
    """Return a scenario for the same persons, and the one record that it omits or None."""
    persons = random.sample(scenario.persons, len(scenario.persons))
    variant = random.choice(["identical", "reordered", "edited", "more tables", "more tables"])
    if variant == "identical":
        return scenario, None
    if variant == "reordered":
        return replace(scenario, persons=persons), None
    if variant == "edited":
        return replace(scenario, persons=persons[1:]), persons[0]
    return replace(scenario, tables=_draw_tables(scenario, random, "further")), None


def get_attribute(axis):
    """Return the attribute that the attribute or grouping `axis` classifies."""
    return "age" if axis in AGE_GROUPINGS else axis


def get_axes(table):
    """Return the attributes and groupings in the query of `table`."""
    return [] if table["query"] == "total" else table["query"].split(" * ")


def _draw_locations(random):
    """Two districts. One town and one grid square each differ from a district by a small area."""
    blocks = [("D1", "B1"), ("D1", "B2"), ("D2", "B3"), ("D2", "B4"), ("D2", "B5")][: random.choice([4, 5])]
    locations = [
        {
            "nation": "nation",
            "district": district,
            "block": block,
            "town": "T1" if block == "B1" else random.choice(["T2", "T2", "T3"]),
            "grid": "G1" if district == "D1" else "G2",
        }
        for district, block in blocks
    ]
    return [*locations, locations[1] | {"grid": "G2"}]


def _add_person(scenario, random, location, categories, household=None):
    index = len(scenario.persons)
    scenario.persons.append(
        location
        | dict(zip(CATEGORIES, categories, strict=True))
        | {
            "household": f"h{index if household is None else household}",
            "income": random.randrange(20_000, 60_000),
            "record_key": f"{random.random():.9f}",
            "tracer": "none",
        }
    )


def _draw_persons(scenario, random, is_dense):
    """Dense data have 3 or 4 persons in almost every finest cell. Sparse data have many cells of 1 and 2."""
    cells = [
        (age, sex, status)
        for age, sex, status in product(*CATEGORIES.values())
        if not (scenario.has_structural_zero and {"age": age, "status": status} == STRUCTURAL_ZERO)
    ]
    small_cell_probability = random.choice([0, 0, 0.02])
    for location in scenario.locations:
        if is_dense:
            counts = [1 if random.random() < small_cell_probability else random.choice([3, 4]) for _ in cells]
            selected = [cell for cell, count in zip(cells, counts, strict=True) for _ in range(count)]
        else:
            weights = [0.2 if status == "rare" else 1 for _, _, status in cells]
            selected = random.choices(cells, weights, k=random.choice([2, 12, 30, 60]))
        for categories in selected:
            _add_person(scenario, random, location, categories)


def _draw_households(scenario, random):
    """The rare persons share their age and sex, so that national counts are large while local counts are small."""
    scenario.locations[-1]["grid"] = "G3"  # a small square, where one rare person is at risk although its block is not
    for household in range(150):
        location = random.choice(scenario.locations)
        for _ in range(random.choice([1, 2])):
            categories = [random.choice(CATEGORIES["age"]), random.choice("fm"), random.choice(["s1", "s2"])]
            _add_person(scenario, random, location, categories, household)
    inside = [person for person in scenario.persons if person["grid"] == "G3"]
    outside = [person for person in scenario.persons if person["grid"] != "G3"]
    for person in [inside[0], *random.sample(outside, random.choice([1, 6, 9, 12, 18, 24]))]:
        person.update(age="a2", sex="f", status="rare")
    if random.random() < 0.15:  # no donor has five members
        for status in ("rare", "s1", "s1", "s1", "s1"):
            _add_person(scenario, random, scenario.locations[0], ["a2", "f", status], "unmatched")


def _add_tracers(scenario, random):
    """Give up to four at-risk households a value of `tracer`, whose table then shows where they are published.

    One more household holds TRACER_COPY_COUNT copies of each value, so that no national count is small. It has a
    unique size, and therefore cannot be swapped.
    """
    rare_persons = [person for person in scenario.persons if person["status"] == "rare"]
    at_risk = []
    for person in random.sample(rare_persons, len(rare_persons)):
        areas = [
            (level, person[level])
            for level in scenario.levels[1:]
            if sum(other[level] == person[level] for other in rare_persons) < 3
        ]
        if areas:
            at_risk.append((person, areas))
    at_risk.sort(key=lambda pair: (pair[0]["household"] != "hunmatched", pair[1][-1][0] in SPINE_LEVELS))
    for index, (person, areas) in enumerate(at_risk[:4]):
        person["tracer"] = tracer = f"t{index}"
        scenario.tracer_risks[tracer] = areas
        for _ in range(TRACER_COPY_COUNT):
            _add_person(scenario, random, scenario.locations[2], ["a3", "m", "s1"], "copies")
            scenario.persons[-1]["tracer"] = tracer


def _add_outlier(scenario, random):
    random.choice(scenario.persons)["income"] = OUTLIER


def _add_swap(scenario, random):
    scenario.steps.append({"method": "swap", "risk": ["status"], "rate": random.choice(["0.05", "0.2"])})
    scenario.randomised_columns |= set(LEVELS) - {"nation"}
    _add_tracers(scenario, random)


def _add_recode(scenario, random):
    step = {"method": "recode", "min_area": random.choice([3, 20, 100])}
    scenario.levels = SPINE_LEVELS
    if random.random() < 0.9:
        step["min_category"] = dict.fromkeys(CATEGORIES, random.choice([3, 20]))
    scenario.steps.append(step)
    scenario.has_hidden_category = True
    scenario.bounded_columns |= set(step.get("min_category", ()))


def _add_sample(scenario, random):
    rate = random.choice([0.2, 0.3, 0.5, 0.5, 0.98])
    scenario.steps.append({"method": "sample", "rate": str(rate), "weights": False})
    scenario.is_sampled = rate <= 0.5


def _add_amount_noise(scenario, random):
    noise = random.choice([{"multiply": 0.3}, {"add": 20_000}, {"add": 5000, "multiply": 0.2}])
    scenario.steps.append({"method": "amount_noise", "amounts": {"income": noise}})
    scenario.randomised_columns.add("income")
    if random.random() < 0.75:  # noise on an amount protects no count
        _add_pram(scenario, random)


def _add_permanent_noise(scenario, random):
    scenario.steps.append({"method": "permanent_noise", "contributor": "household", **FACTOR_SETTINGS})
    scenario.randomised_columns.add("income")
    _add_pram(scenario, random)


def _add_split_sample(scenario, random):
    scenario.steps.append({"method": "split_sample", "amounts": {"income": {"width": 20_000, "splits": 4}}})
    scenario.randomised_columns.add("income")
    _add_pram(scenario, random)
    if random.random() < 0.25:
        _add_outlier(scenario, random)


def _add_pram(scenario, random):
    attribute = random.choice(["status", "status", "age", "sex"])
    scenario.steps.append({"method": "pram", "change": {attribute: random.choice([{"keep": "0.7"}, {"epsilon": 1}])}})
    scenario.randomised_columns.add(attribute)


def _add_k_anonymity(scenario, random):
    k = random.choice([2, 3, 3, 3, 5, 5, 100])
    attributes = list(CATEGORIES) if random.random() < 0.6 else ["age", "sex"]
    scenario.steps.append({"method": "k_anonymity", "k": k, "keys": ["block", *attributes]})
    scenario.levels = [level for level in scenario.levels if level != "grid"]
    scenario.has_hidden_category = True
    scenario.bounded_columns |= set(attributes)
    scenario.threshold = min(k, 3)


def _add_synthesise(scenario, random):
    columns = random.choice([None, ["status"], ["status", "income"], ["age", "status", "income"]])
    step = {"method": "synthesise", "leaf": random.choice([5, 20])}
    if columns:
        step["columns"] = columns
    scenario.steps.append(step)
    scenario.randomised_columns |= set(columns or [*CATEGORIES, *LEVELS, "income"])
    if "income" in scenario.randomised_columns and random.random() < 0.7:
        _add_outlier(scenario, random)
        step["copies"] = 4
        scenario.public_use = ["status", "income"]


def _add_tabulate(scenario, random):
    """Sums after one or two record steps."""
    builders = random.choice(
        [[_add_pram], [_add_k_anonymity], [_add_recode], [_add_sample, _add_amount_noise], [_add_amount_noise]]
    )
    for add_step in builders:
        add_step(scenario, random)
    scenario.steps.append({"method": "tabulate", "magnitude": "income"})
    if random.random() < 0.25:
        _add_outlier(scenario, random)


def _add_cellkey(scenario, random):
    step = {"method": "cellkey", "record_key": "record_key", "max_noise": 3, "variance": random.choice(["1.5", "2"])}
    if random.random() < 0.7:
        step["magnitude"] = "income"
        _add_outlier(scenario, random)
    scenario.steps.append(step)


def _add_suppress(scenario, random):
    scenario.threshold = random.choice([3, 3, 4])
    step = {"method": "suppress", "threshold": scenario.threshold}
    if random.random() < 0.5:
        step["magnitude"] = "income"
        for person in random.sample(scenario.persons, 4):
            person["income"] = random.choice([0, 400_000, 3_000_000])
    _homogenise_block(scenario, random)
    scenario.steps.append(step)


def _add_coarsen(scenario, random):
    scenario.threshold = random.choice([3, 3, 4])
    step = {"method": "coarsen", "threshold": scenario.threshold, "group_disclosure": random.random() < 0.5}
    step |= {"decoy_rate": random.choice(["0.01", "0.25"]), "ordered": random.choice([[], ["age"]])}
    if "grid" in scenario.levels and random.random() < 0.8:  # it is refused beside another level
        scenario.levels = random.choice([["nation", "grid"], [*SPINE_LEVELS, "town"]])
    _homogenise_block(scenario, random)
    scenario.steps.append(step)


def _homogenise_block(scenario, random):
    if random.random() < 0.4:
        for person in scenario.persons:
            if person["block"] == "B3":
                person["status"] = "s2"


def _add_rounding(scenario, random):
    step = {"method": scenario.method, "base": random.choice([3, 5, 10])}
    if scenario.method == "controlled_round":
        step["steps"] = 2
    scenario.steps.append(step)


_STEP_BUILDERS = {
    "swap": _add_swap,
    "recode": _add_recode,
    "sample": _add_sample,
    "amount_noise": _add_amount_noise,
    "permanent_noise": _add_permanent_noise,
    "split_sample": _add_split_sample,
    "pram": _add_pram,
    "k_anonymity": _add_k_anonymity,
    "synthesise": _add_synthesise,
    "tabulate": _add_tabulate,
    "cellkey": _add_cellkey,
    "suppress": _add_suppress,
    "coarsen": _add_coarsen,
    "random_round": _add_rounding,
    "controlled_round": _add_rounding,
    "small_count_round": _add_rounding,
}


def _draw_record_outputs(scenario, random):
    """Add a public-use file or sums to some scenarios."""
    if scenario.public_use:
        return
    if random.random() < 0.35:
        scenario.public_use = [random.choice(["district", "block"]), *random.sample(list(CATEGORIES), 2)]
        if scenario.method in AMOUNT_METHODS or random.random() < 0.2:
            scenario.public_use.append("income")
    elif scenario.method in AMOUNT_METHODS or random.random() < 0.1:
        scenario.steps.append({"method": "tabulate", "magnitude": "income"})


def _draw_tables(scenario, random, prefix):
    """Most tables include an attribute that a step randomises, if there is one."""
    randomised_attributes = sorted(scenario.randomised_columns & set(CATEGORIES))
    tables = {}
    for index in range(random.choice([3, 4] if scenario.method == "cellkey" else [1, 2, 2, 3])):
        attributes = random.sample(list(CATEGORIES), random.choice([1, 1, 2]))
        if randomised_attributes and not set(attributes) & set(randomised_attributes) and random.random() < 0.9:
            attributes.append(random.choice(randomised_attributes))
        axes = [random.choice(["age", *AGE_GROUPINGS]) if name == "age" else name for name in attributes]
        levels = [level for level in scenario.levels if random.random() < 0.65] or scenario.levels[1:2]
        table = {"query": " * ".join(axes), "levels": levels, "margins": random.random() < 0.5}
        unused_attributes = [name for name in CATEGORIES if name not in attributes]
        if unused_attributes and random.random() < 0.3:
            name = random.choice(unused_attributes)
            table["where"] = {name: random.sample(CATEGORIES[name], len(CATEGORIES[name]) - 1)}
        tables[f"{prefix}{index}"] = table
    return tables
