"""Writes certificate.html from the manifest alone, and checks that a stored one follows from its manifest.

`verify` renders the page again and compares the bytes. Any change to the output for an existing manifest therefore
needs a new `CERTIFICATE_VERSION`; a test pins the output of the current one.
"""

from pathlib import Path

from pipeline.certificate.contents import describe_steps, describe_tables, describe_unprotected
from pipeline.certificate.guarantee import describe_budget, describe_guarantee
from pipeline.certificate.markup import render_html
from pipeline.errors import InputError, VerificationError
from pipeline.model.labels import Labels
from pipeline.storage.manifest import MANIFEST, Manifest

CERTIFICATE = "certificate.html"
CERTIFICATE_VERSION = 1

_HEAD = t"""\
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<style>
body {{ font: 16px/1.45 system-ui, sans-serif; color: #111; background: #fff; max-width: 52rem; margin: 0 auto;
  padding: 1em 1em 2em; overflow-wrap: anywhere; }}
h1 {{ font-size: 1.6em; line-height: 1.2; margin: .5em 0; }}
h2 {{ font-size: 1.15em; margin: 1.2em 0 .4em; border-bottom: 1px solid #888; break-after: avoid; }}
p, ul, ol {{ margin: .4em 0; }}
ul, ol {{ padding-left: 1.4em; }}
ol li {{ margin: .3em 0; }}
.warning {{ border: 3px solid #8f3f00; background: #fff3e8; padding: .3em 1em; margin: .8em 0; }}
.warning h2 {{ border: 0; margin-top: .3em; }}
.figures, .columns {{ display: flex; flex-wrap: wrap; gap: .4em 2.5em; align-items: start; }}
.figures b {{ font-size: 1.4em; }}
.settings, .rules, table, footer {{ font-size: .88em; }}
table {{ border-collapse: collapse; }}
table.text {{ width: 100%; }}
th, td {{ padding: .12em .8em .12em 0; text-align: left; vertical-align: top; border-bottom: 1px solid #ccc; }}
thead th {{ border-bottom: 2px solid #555; overflow-wrap: normal; }}
tbody th {{ font-weight: 400; min-width: 5em; }}
.text tbody th {{ min-width: 9em; }}
.text td {{ min-width: 5.5em; }}
.numbers td, .numbers th + th {{ text-align: right; font-variant-numeric: tabular-nums; }}
.numbers td {{ white-space: nowrap; }}
tr, li, .columns, .warning {{ break-inside: avoid; }}
footer {{ margin-top: 1.4em; border-top: 1px solid #888; }}
@page {{ margin: 12mm 14mm; }}
@media print {{ body {{ font-size: 8.5pt; line-height: 1.3; max-width: none; padding: 0; }}
  h2 {{ margin-top: .8em; }} }}
</style>
"""
_NOT_PUBLISHABLE = t"""\
<style>@page {{ @top-center {{ content: "NOT PUBLISHABLE"; font: bold 9pt sans-serif; }} }}</style>
"""
_SEED_WARNING = t"""\
<section class="warning">
<h2>NOT PUBLISHABLE</h2>
<p>Do not publish this release. It comes from a run with a seed, which is for tests and studies. Anyone who guesses the
seed can recompute its random choices and remove its noise, and it skipped the checks that a publishable run must pass.
</p>
</section>
"""


def render_certificate(manifest: Manifest) -> bytes:
    """Return the page for `manifest`. It does not depend on the checksums, which include its own."""
    sections = manifest.parse_sections()
    labels, root_name = Labels(sections), sections.geography.root_name
    title = f"Disclosure protection certificate{f': {root_name}' if root_name else ''}"
    body = [
        () if manifest.publishable else _SEED_WARNING,
        describe_guarantee(manifest),
        describe_steps(manifest),
        describe_budget(manifest, labels),
        describe_unprotected(manifest, sections, labels),
        describe_tables(manifest, sections, labels),
    ]
    page = t"""\
<!doctype html>
<html lang="en">
<head>
{_HEAD}{() if manifest.publishable else _NOT_PUBLISHABLE}\
<title>{"" if manifest.publishable else "NOT PUBLISHABLE. "}{title}</title>
</head>
<body>
<h1>{title}</h1>
{body}<footer><p>Written by {manifest.product} from <code>{MANIFEST}</code>, which has the exact settings. This page is
not signed, and is no approval to publish. <code>tallyveil verify</code> checks it and the tables against the manifest,
but cannot confirm that the method was applied to the records.</p></footer>
</body>
</html>
"""
    return render_html(page).encode()


def write_certificate(public_directory: Path, manifest: Manifest, *, is_publishable: bool) -> Manifest:
    """Write the certificate, and return `manifest` with its version."""
    manifest = manifest.model_copy(update={"publishable": is_publishable, "certificate_version": CERTIFICATE_VERSION})
    stored = Manifest.model_validate(manifest.to_json(), by_name=False)  # as `verify` will read it
    (public_directory / CERTIFICATE).write_bytes(render_certificate(stored))
    return manifest


def validate_certificate_version(public_directory: Path, manifest: Manifest) -> None:
    """Raise `InputError` if the certificate is of a later version, which cannot be checked."""
    if (manifest.certificate_version or 0) > CERTIFICATE_VERSION:
        cause = f"{CERTIFICATE} has version {manifest.certificate_version}, which needs a later tallyveil"
        raise InputError(f"{public_directory}: {cause}. Upgrade it")


def check_certificate(public_directory: Path, manifest: Manifest) -> list[str]:
    """Return a description of the check of the certificate, if `manifest` declares one, or raise on a difference."""
    if (version := manifest.certificate_version) is None:
        return []
    if CERTIFICATE not in manifest.checksums:
        raise VerificationError(f"{CERTIFICATE} is missing")
    if version < CERTIFICATE_VERSION:
        return [f"{CERTIFICATE} matches its checksum. Its text is of an earlier version, and was not compared"]
    if (public_directory / CERTIFICATE).read_bytes() != render_certificate(manifest):
        raise VerificationError(f"{CERTIFICATE} does not follow from {MANIFEST}")
    return [f"{CERTIFICATE} follows from the manifest"]
