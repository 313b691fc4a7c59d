"""Invalid input exits with status 2 before any noise is drawn, and reports the location, cause and remedy."""

import polars as pl
import pytest

import pipeline
from pipeline.tabular.files import open_source

NEW_ROW = "persons.csv, line 40"
WIDE_ATTRIBUTES = "".join(f"[attributes.w{index}]\nvalues = {list(range(100))}\n" for index in range(4))


@pytest.fixture
def run_rejected(town, cli):
    """Return a function that runs `town`, asserts that its input is rejected, and returns the output."""

    def run_command():
        exit_status, output = cli("run", town.config, "--out", town.output_directory)
        assert exit_status == 2
        assert not town.output_directory.exists()
        return output

    return run_command


@pytest.mark.parametrize(
    ("row", "fragments"),
    [
        ("01101,house,04,f,1", [f"{NEW_ROW}, column age", "'04' is not a category", "attributes.age.values"]),
        ("01109,house,01,f,1", [f"{NEW_ROW}, column geoid", "'01109' is not an area listed", "add the area"]),
        ("1.1E+03,house,01,f,1", [f"{NEW_ROW}, column geoid", "spreadsheet rounded", "as text"]),
        ("01101,,01,f,1", [f"{NEW_ROW}, column home", "empty", "Fill it in"]),
        (",house,01,f,1", [f"{NEW_ROW}, column geoid", "empty"]),
        ("01101,house,01,f,", [f"{NEW_ROW}, column n", "empty"]),
        ("01101,house,01,f", [NEW_ROW, "fewer cells than the header: 4, where 5"]),
        ("01101,house,01,f,-1", [f"{NEW_ROW}, column n", "negative", "correct it"]),
        ("01101,house,01,f,1.5", [f"{NEW_ROW}, column n", "not a whole number", "correct it"]),
        ("01101,house,01,f,1.000", [f"{NEW_ROW}, column n", "thousands separator"]),
        ("01101,house,01,f,1,,01101", [NEW_ROW, "more cells than the header"]),
        ("01101,house,01,f,1,000", [NEW_ROW, "more cells than the header"]),
        ("01101,house,01,f,99999999999999999999", [f"{NEW_ROW}, column n", "above the limit"]),
        ("01101,house,01,f,2000000000", ["persons.csv", "more than 2,000,000,000 people"]),
        ('01101,"house,01,f,1', [NEW_ROW, "quote is not closed"]),
        ("\n\n01101,house,04,f,1", ["persons.csv, line 42"]),
        ("01102,dorm,01,f,1", [NEW_ROW, "structural zero", "drop that invariant"]),
        ("01101,dorm,02,f,1", ["areas.csv, line 2", "block 01101 has more than 0", "widen per_unit"]),
        ("01101 house 01 f 1", [NEW_ROW, "fewer cells than the header: 1, where 5"]),
        ("01101 house 01 f 1,,,,", [f"{NEW_ROW}, column geoid", "'01101...'"]),
        (
            '01101,house,01,",1\n01101,house,01,f,1\n01101,house,01,",1',
            [NEW_ROW, "runs over what look like further rows"],
        ),
        ("01101;house;01;f;1,,,,", [f"{NEW_ROW}, column geoid", "'01101...'"]),
    ],
)
def test_invalid_record_is_rejected(town, run_rejected, row, fragments):
    town.append_text("persons.csv", row + "\n")
    output = run_rejected()
    assert [fragment for fragment in fragments if fragment not in output] == []
    assert row.strip() not in output


@pytest.mark.parametrize("trailer", ["", "\n\n,,,,\n"])
def test_file_with_only_a_header_is_rejected(town, run_rejected, cli, trailer):
    town.config.with_name("persons.csv").write_text("geoid,home,age,sex,n\n" + trailer)
    assert "persons.csv: has no records" in run_rejected()
    exit_status, output = cli("run", town.config, "--out", town.output_directory, "--check")
    assert exit_status == 2
    assert "persons.csv: has no records" in output


@pytest.mark.parametrize(
    ("name", "old", "new", "fragments"),
    [
        ("persons.csv", ",sex,", ",sexe,", ["persons.csv, line 1", "no column 'sex'", "'sexe'", "Add the column"]),
        ("persons.csv", ",sex,", ",age,", ["persons.csv, line 1", "two columns are called 'age'"]),
        ("persons.csv", "geoid,home,age,sex,n\n", "", ["persons.csv, line 1", "no header"]),
        ("persons.csv", "geoid,", "01101,house,01,f,1\ngeoid,", ["persons.csv, line 1", "may be a record"]),
        ("areas.csv", "01103", "01101", ["areas.csv, line 4", "duplicate area '01101'", "line 2", "List it once"]),
        ("areas.csv", "01103", "011", ["areas.csv, line 4", "has 3 characters"]),
        ("areas.csv", "01103,00", "01103,", ["areas.csv, line 4, column place", "no_area"]),
        ("areas.csv", "01103,00,0", "01103,00,1", ["areas.csv, line 4", "block 01103 has fewer than 1"]),
        ("areas.csv", "01103,00,0", "01103,00,-1", ["areas.csv, line 4, column dorms", "negative"]),
        ("config.toml", ", block = 5 }", " }\nlength = 5", ["areas.csv, line 4, column place", "lies in two areas"]),
        ("config.toml", "persons.csv", "missing.csv", ["missing.csv", "no such file"]),
        ("config.toml", "areas.csv", "persons.csv", ["geography is the confidential file"]),
        (
            "config.toml",
            "[tables]",
            WIDE_ATTRIBUTES + "[tables]",
            ["config.toml", "too large", "1,200,000,000", "fewer attributes"],
        ),
        ("config.toml", "[tables]", "[tables", ["config.toml", "not valid TOML", "line 25"]),
        ("config.toml", "[data]", "version = 2\n[data]", ["config.toml: version"]),
        ("config.toml", "rho", "roh", ["protect[1]", "unknown key 'roh'", "Did you mean 'rho'?"]),
        ("config.toml", "off_spine", "offspine", ["geography: unknown key", "Did you mean 'off_spine'?"]),
        ("config.toml", '"topdown"', '"top-down"', ["Did you mean 'topdown'?"]),
        ("config.toml", 'rho = "1"', 'rho = "0"', ["rho: must be above 0"]),
        ("config.toml", 'rho = "1"', 'rho = "1/0"', ["rho: '1/0' is not a number"]),
        ("config.toml", 'rho = "1"', 'rho = "2 1/2"', ["'2 1/2' is not a number"]),
        ("config.toml", "[[protect]]", "[protect]", ["protect: must be a list", "double brackets"]),
        ("config.toml", 'count = "n"', "count = true", ["data.count: must name the column"]),
        ("config.toml", "block = 5", "block = 6", ["areas.csv, line 2", "has 5 characters", "length = N"]),
        ("config.toml", ", block = 5", "", ["areas.csv, line 2", "has 5 characters", "length = N"]),
        ("config.toml", 'rho = "1"', "rho = inf", ["not a number"]),
        ("config.toml", 'rho = "1"', 'rho = "1e-12"', ["standard deviation above 100,000", "Raise the budget"]),
        ("config.toml", 'rho = "1"', "rho = 1\nepsilon = 1", ["either rho or epsilon"]),
        ("config.toml", 'rho = "1"', "rho = 1\nlevels.place.weight = 1", ["levels.place", "off the spine"]),
        ("config.toml", 'rho = "1"', "rho = 1\nlevels.blok.weight = 1", ["Did you mean 'block'?"]),
        ("config.toml", 'rho = "1"', "rho = 1\nlevels.block.weight = 0", ["nothing has a weight"]),
        ("config.toml", 'yes = ["02"', 'yes = ["01"', ["groupings.adult", "must not overlap"]),
        ("config.toml", '["f", "m"]', '["f", "m", "f"]', ["attributes.sex", "listed twice"]),
        ("config.toml", '"sex * adult"', '"age * adult"', ["tables.adults", "twice"]),
        ("config.toml", '"sex * adult"', '"sex * adults"', ["Did you mean 'adult'?"]),
        ("config.toml", "full =", '"../full" =', ["cannot name a file"]),
        ("config.toml", "margins = true", 'unit = "households"', ["table adults", "an attribute of persons"]),
        ("config.toml", 'level = "state"', 'level = "place"', ["cannot guarantee total exact by place"]),
        ("config.toml", "[1, 50]", "[50, 1]", ["invariants.bound[1]", "per_unit"]),
    ],
)
def test_invalid_file_is_rejected(town, run_rejected, name, old, new, fragments):
    town.replace_text(name, old, new)
    output = run_rejected()
    assert [fragment for fragment in fragments if fragment not in output] == []


def test_undeclared_encoding_is_rejected(town, run_rejected):
    with (town.directory / "persons.csv").open("ab") as file:
        file.write(b"01101,house,01,f,1\n" * 2000 + "01101,hôtel,01,f,1\n".encode("cp1252"))
    assert "line 2040: is not UTF-8" in run_rejected()


def test_undeclared_count_column_is_rejected(town, run_rejected):
    town.replace_text("persons.csv", ",n\n", ",Count\n")
    town.replace_text("config.toml", 'count = "n"', "")
    assert 'write count = "Count"' in run_rejected()


def test_any_corrupt_byte_of_a_parquet_page_gives_rows_or_an_input_error(tmp_path):
    pl.DataFrame({"a": ["x", "y"] * 20}).write_parquet(path := tmp_path / "a.parquet", compression="uncompressed")
    content, messages = path.read_bytes(), set()
    for offset in range(4, 90):
        path.write_bytes(content[:offset] + b"\xff" + content[offset + 1 :])
        try:
            open_source(path, "", {"a": ["a"]}, {}).read_all()
        except pipeline.InputError as error:
            messages.add(str(error))
    assert [("is damaged" in message) for message in messages] == [True]


def test_corrupt_parquet_file_is_rejected(town, run_rejected):
    (town.directory / "persons.csv").rename(town.directory / "persons.parquet")
    town.replace_text("config.toml", "persons.csv", "persons.parquet")
    assert "persons.parquet: is damaged" in run_rejected()


def test_area_with_two_parents_is_rejected(tmp_path, cli):
    config = pipeline.init(tmp_path, "regions")
    with (tmp_path / "districts.csv").open("a") as file:
        file.write("Coast,Aldervik,Harbour,town\n")
    exit_status, output = cli("run", config, "--out", tmp_path / "out")
    assert exit_status == 2
    assert "column municipality: municipality 'Aldervik' has two parents" in output
    assert "see line 2 too" in output


def test_record_with_a_conflicting_parent_is_rejected(tmp_path):
    config = pipeline.init(tmp_path, "regions")
    data = pl.read_csv(tmp_path / "counts.csv").with_columns(province=pl.lit("Coast"))
    with pytest.raises(pipeline.InputError, match="the data frame, row 1, column province: its district has another"):
        pipeline.run(config, tmp_path / "out", data=data)


def test_error_omits_a_record_that_was_parsed_as_the_header(town):
    with pytest.raises(pipeline.InputError, match="there is no column") as error_info:
        town.run(data=pl.read_csv(b"Ann Lee,01101,dorm\n"))
    assert "Ann" not in str(error_info.value)


def test_records_cannot_be_the_list_of_areas(town):
    with pytest.raises(pipeline.InputError, match="Use a public list"):
        town.run(data=town.persons, geography=town.persons)


def test_code_of_a_coarser_area_is_not_zero_padded(town):
    config = town.load_config() | {"geography": {"code": "geoid", "levels": {"state": 5, "tract": 7}}, "invariants": {}}
    with pytest.raises(pipeline.InputError, match="row 2, column geoid: '44001' has 5 characters"):
        pipeline.plan(config, geography=pl.DataFrame({"geoid": ["4400101", "44001"]}))


def test_existing_confidential_directory_is_not_modified(town):
    (town.output_directory / "confidential").mkdir(parents=True)
    (town.output_directory / "confidential/key").write_text("existing")
    with pytest.raises(pipeline.InputError, match="not from a run"):
        town.run()
    assert (town.output_directory / "confidential/key").read_text() == "existing"
