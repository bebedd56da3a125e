"""Selects the definitions that a page shows, for a reader who is new to qrl-fed."""

from collections.abc import Iterable, Sequence

from qrl_fed.protocol.presenter import StoredConfig
from qrl_fed.report.components.table import ReportTable
from qrl_fed.report.formatting import get_task

# The terms that every task shares. The others come from `TaskPresenter.get_glossary`.
_COMMON_DEFINITIONS = {
    "bytes on the air": "Everything sent either way, with headers and repeats of lost frames.",
    "value network": "The size of the classical network that each client trains beside the model, and never sends.",
    "mean client": "The mean of the clients' scores, each on held-out data that is like that client's own.",
    "worst client": "The worst of the clients' scores.",
    "bytes a round": "The size of the parameters, which a client receives in each round.",
}


def explain_terms(terms: Iterable[str], config: StoredConfig) -> dict[str, str]:
    """Return the definition of each of `terms` that has one."""
    definitions = _COMMON_DEFINITIONS | get_task(config).presenter.get_glossary(config)
    return {term: definitions[term] for term in terms if term in definitions}


def explain_table_terms(table: ReportTable, config: StoredConfig, excluded: Sequence[str] = ()) -> dict[str, str]:
    """Define the headings of a score table, and the baselines in its last section."""
    baseline_labels = [row.label for row in table.sections[-1]]
    terms = [*table.headings, *get_task(config).presenter.get_baseline_terms(baseline_labels)]
    return explain_terms((term for term in terms if term not in excluded), config)


def explain_headline_terms(configs: Sequence[StoredConfig]) -> dict[str, str]:
    """Define each metric of an experiment's arms, whose settings are `configs`, and then the headline's other terms."""
    metric_definitions = {}  # by metric and variant
    other_definitions: dict[str, str] = {}
    for config in configs:
        task = get_task(config)
        variant = task.presenter.get_metric_variant(config)
        for metric, definition in explain_terms([task.metric], config).items():
            metric_definitions[metric, variant] = definition
        other_definitions |= explain_terms(task.presenter.headline_terms, config)
    definitions = {}
    for (metric, variant), definition in metric_definitions.items():
        term = f"{metric} under {variant}" if variant and len(metric_definitions) > 1 else metric
        definitions[term] = definition
    return definitions | other_definitions
