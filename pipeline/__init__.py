"""tallyveil's Python API. Each name is imported on first use, so that the command starts quickly."""

from pipeline.errors import InputError, VerificationError
from pipeline.version import __version__
lazy from pipeline.api.config_generation import draft
lazy from pipeline.api.exporting import export
lazy from pipeline.api.importing import import_legacy
lazy from pipeline.api.ptables import design_ptable, perturb, write_ptable
lazy from pipeline.api.releases import Release, check, estimate, plan, run, spending, verify
lazy from pipeline.api.sample_inputs import demo, init, presets, synth
lazy from pipeline.api.table_requests import RequestedTable, request_table
lazy from pipeline.api.validation import validate_model
lazy from pipeline.inference.bootstrap import Replicates, bootstrap
lazy from pipeline.inference.combining import combine
lazy from pipeline.inference.corrections.bounds import bound_regression
lazy from pipeline.inference.corrections.discontinuity import fit_discontinuity
lazy from pipeline.inference.corrections.interval_regression import fit_interval_regression
lazy from pipeline.inference.corrections.regression import fit_regression
lazy from pipeline.inference.corrections.suppressed import bound_suppressed_cells
lazy from pipeline.inference.corrections.turnbull import estimate_distribution
lazy from pipeline.inference.estimates import Estimates
lazy from pipeline.inference.noisy_tables.augmentation import sample_mcmc
lazy from pipeline.inference.noisy_tables.independence import assess_independence
lazy from pipeline.inference.noisy_tables.rejection import sample_abc
lazy from pipeline.inference.noisy_tables.table import estimate_counts
lazy from pipeline.inference.posterior.draws import Posterior, posterior
lazy from pipeline.inference.unbiased import query
lazy from pipeline.methods.cellkey.files import read_ptable
lazy from pipeline.methods.cellkey.ptable import PerturbationTable
lazy from pipeline.metrics.anonymity import anonymity
lazy from pipeline.release.planning import Plan
lazy from pipeline.release.preflight import Rehearsal
lazy from pipeline.reports.runner import Report, report, score
lazy from pipeline.steps.noise_secret import create_noise_secret
lazy from pipeline.studies.runner import compare
lazy from pipeline.verification.verifier import Verification

__all__ = [
    "Estimates",
    "InputError",
    "PerturbationTable",
    "Plan",
    "Posterior",
    "Rehearsal",
    "Release",
    "Replicates",
    "Report",
    "RequestedTable",
    "Verification",
    "VerificationError",
    "__version__",
    "anonymity",
    "assess_independence",
    "bootstrap",
    "bound_regression",
    "bound_suppressed_cells",
    "check",
    "combine",
    "compare",
    "create_noise_secret",
    "demo",
    "design_ptable",
    "draft",
    "estimate",
    "estimate_counts",
    "estimate_distribution",
    "export",
    "fit_discontinuity",
    "fit_interval_regression",
    "fit_regression",
    "import_legacy",
    "init",
    "perturb",
    "plan",
    "posterior",
    "presets",
    "query",
    "read_ptable",
    "report",
    "request_table",
    "run",
    "sample_abc",
    "sample_mcmc",
    "score",
    "spending",
    "synth",
    "validate_model",
    "verify",
    "write_ptable",
]
