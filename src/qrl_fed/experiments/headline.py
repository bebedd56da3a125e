"""The headline of an experiment: a few sentences that state only what its corrected tests support."""

from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from qrl_fed.common.records import ExperimentSummary, PairedTest
from qrl_fed.common.text import format_count
from qrl_fed.experiments.contrasts import (
    BASELINE_AXIS,
    BLIND_RIVAL,
    RANDOM_RIVAL,
    TUNED_RIVAL,
    format_name_without_axis,
)
from qrl_fed.experiments.statistics import MIN_SEEDS, SIGNIFICANCE_LEVEL, count_required_seeds

METRIC_NAMES = {
    "cost": "cost",
    "return": "return",
    "worst_return": "worst return",
    "client_cost": "mean client cost",
    "worst_client_cost": "worst client cost",
    "client_return": "mean client return",
    "worst_client_return": "worst client return",
    "clock_seconds": "simulated time",
    "bytes": "traffic",
    "joules": "energy",
}
METRIC_UNITS = dict.fromkeys(METRIC_NAMES, "") | {"clock_seconds": " s", "bytes": " B", "joules": " J"}
RIVAL_NAMES = {TUNED_RIVAL: "the best threshold", BLIND_RIVAL: "the best blind rule", RANDOM_RIVAL: "the random policy"}

_VERDICT_PHRASES = {
    "lower": "lower",
    "higher": "higher",
    "equal": "the same on every seed",
    "unclear": "not clearly different",
    "too few seeds": "unknown, as there are too few seeds,",
}
_FAVOURABLE_VERDICTS = {"cost": "lower", "return": "higher"}
_MAX_ARM_SENTENCES = 6  # further comparisons between arms are left to the tables
_MAX_LISTED_NAMES = 5  # a clause about more arms gives their count instead of their names
_MAX_LISTED_BASELINE_NAMES = 2  # the same limit, in a sentence about a baseline


class _SentenceTemplate(NamedTuple):
    """The wording that the tests of one sentence share."""

    subject: str  # such as "Against “A”, cost is"
    preposition: str  # precedes the names
    noun: str  # what the names refer to, if they are counted


def format_signed(value: float, scale: float) -> str:
    """Format `value` with its sign, and with as many decimals as suit a number of the magnitude of `scale`."""
    if abs(scale) < 1:
        decimal_count = 4
    elif abs(scale) < 100:
        decimal_count = 2
    else:
        decimal_count = 0
    return f"{value:+z,.{decimal_count}f}"


def build_headline(summary: ExperimentSummary) -> list[str]:
    """Return the sentences that state the experiment's findings and their limitations."""
    tests = summary["tests"]
    seed_count = len(summary["seeds"])
    underpowered_tests = [test for test in tests if test["verdict"] == "too few seeds"]
    family_sizes = Counter(test["family"] for test in tests)
    max_family_size = max((family_sizes[test["family"]] for test in underpowered_tests), default=1)
    required_seed_count = count_required_seeds(max_family_size)
    lacks_seeds = seed_count < required_seed_count

    if seed_count < MIN_SEEDS or (lacks_seeds and underpowered_tests == tests):
        verb = "is" if seed_count == 1 else "are"
        sentences = [
            f"Too few seeds to conclude anything: there {verb} {seed_count}, and the corrected "
            f"paired tests take at least {required_seed_count}. Add more to `seeds`, and resume."
        ]
    else:
        sentences = _describe_findings(summary)
        if lacks_seeds:
            test_count = format_count(len(underpowered_tests), "test")
            sentences.append(
                f"With {seed_count} seeds, {test_count} cannot pass the correction: use {required_seed_count}."
            )
    if summary["failed"]:
        sentences.append(f"{format_count(summary['failed'], 'run')} failed, and nothing here counts them.")
    return sentences


def _describe_findings(summary: ExperimentSummary) -> list[str]:
    sentences = list(_iter_arm_sentences(summary))
    if len(sentences) > _MAX_ARM_SENTENCES:
        sentences = [*sentences[:_MAX_ARM_SENTENCES], "The tables have the other comparisons."]
    if borderline_count := sum(map(_is_significant_only_uncorrected, summary["tests"])):
        differences = format_count(borderline_count, "difference")
        sentences.append(
            f"{len(summary['seeds'])} seeds are too few to settle {differences} that only an uncorrected test finds."
        )
    if len(summary["tasks"]) > 1:
        sentences.append(f"The arms have {len(summary['tasks'])} different tasks, and scores compare only within one.")
    return [*sentences, *_iter_baseline_sentences(summary)]


def _is_significant_only_uncorrected(test: PairedTest) -> bool:
    if test["family"] != "headline" or test["verdict"] != "unclear":
        return False
    return test["p"] is not None and test["p"] < SIGNIFICANCE_LEVEL


def _iter_arm_sentences(summary: ExperimentSummary) -> Iterator[str]:
    """Yield the sentences about the "headline" family.

    In a grid, each sentence follows one change of one axis across all values of the other axes. No overall winner is
    named, since it could be a condition, such as an attack or a link type, rather than a choice.
    """
    arms_by_name = {arm["name"]: arm for arm in summary["arms"]}
    tests_by_template: dict[_SentenceTemplate, dict[str, PairedTest]] = {}
    for test in summary["tests"]:
        if test["family"] != "headline":
            continue
        axis = test["along"]
        arm = arms_by_name[test["arm"]]
        arm_label = arm["place"][axis]
        rival_label = arms_by_name[test["rival"]]["place"][axis]
        metric_name = METRIC_NAMES[test["metric"]]
        if name := format_name_without_axis(arm, axis):
            template = _SentenceTemplate(f"For “{arm_label}” against “{rival_label}”, {metric_name} is", "with", "case")
        else:
            name = arm_label
            template = _SentenceTemplate(f"Against “{rival_label}”, {metric_name} is", "for", "arm")
        tests_by_template.setdefault(template, {})[name] = test
    for template, tests_by_name in tests_by_template.items():
        yield _format_sentence(template, tests_by_name, _MAX_LISTED_NAMES)


def _iter_baseline_sentences(summary: ExperimentSummary) -> Iterator[str]:
    """Yield a sentence about the tuned baseline, and one about a blind baseline unless every arm beats it."""
    for rival, (metric, favourable_verdict) in product(RIVAL_NAMES, _FAVOURABLE_VERDICTS.items()):
        tests_by_name = {
            test["arm"]: test
            for test in summary["tests"]
            if (test["along"], test["rival"], test["metric"]) == (BASELINE_AXIS, rival, metric)
        }
        all_arms_win = all(test["verdict"] == favourable_verdict for test in tests_by_name.values())
        if tests_by_name and (rival == TUNED_RIVAL or not all_arms_win):
            template = _SentenceTemplate(f"Against {RIVAL_NAMES[rival]}, {metric} is", "for", "arm")
            yield _format_sentence(template, tests_by_name, _MAX_LISTED_BASELINE_NAMES)


def _format_sentence(template: _SentenceTemplate, tests_by_name: dict[str, PairedTest], max_name_count: int) -> str:
    """Format a sentence with one clause for each verdict that occurs."""
    clauses = []
    for verdict, phrase in _VERDICT_PHRASES.items():
        matching_tests = {name: test for name, test in tests_by_name.items() if test["verdict"] == verdict}
        if not matching_tests:
            continue
        is_significant = verdict in ("lower", "higher")
        if len(matching_tests) > max_name_count:
            names = _format_group(list(matching_tests.values()), len(tests_by_name), template.noun, is_significant)
        else:
            names = _format_names(matching_tests, is_significant)
        clauses.append(f"{phrase} {template.preposition} {names}")
    return f"{template.subject} {'; '.join(clauses)}."


def _format_group(tests: list[PairedTest], total_count: int, noun: str, show_differences: bool) -> str:
    """Format a count, such as "all 7 arms (-0.0200 to -0.0100)"."""
    text = f"all {len(tests):,} {noun}s" if len(tests) == total_count else format_count(len(tests), noun)
    if show_differences:
        lowest = min(tests, key=lambda test: test["difference"])
        highest = max(tests, key=lambda test: test["difference"])
        text += f" ({_format_difference(lowest)} to {_format_difference(highest)})"
    return text


def _format_names(tests_by_name: dict[str, PairedTest], show_differences: bool) -> str:
    """Format a list, such as "“B” (-0.0200) and “C” (-0.0100)"."""
    *leading_items, last_item = (
        f"“{name}” ({_format_difference(test)})" if show_differences else f"“{name}”"
        for name, test in tests_by_name.items()
    )
    return f"{', '.join(leading_items)} and {last_item}" if leading_items else last_item


def _format_difference(test: PairedTest) -> str:
    return format_signed(test["difference"], test["difference"]) + METRIC_UNITS[test["metric"]]
