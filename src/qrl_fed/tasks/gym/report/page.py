"""The variables of gym_run.html."""

from qrl_fed.common.records import Result
from qrl_fed.common.text import format_setting
from qrl_fed.report.components.table import ReportTable, TableRow
from qrl_fed.report.formatting import format_number
from qrl_fed.report.run.charts import build_learning_curve, build_score_line


def build_gym_context(result: Result) -> dict[str, object]:
    variant_count = len(result["returns"])
    context: dict[str, object] = {
        "variant_count": variant_count,
        "variant_table": _build_variant_table(result),
        "has_paired_evaluation": "comparisons" in result,
    }
    if variant_count > 1:
        worst_return_line = build_score_line(result, "worst_return", "threshold", "worst version")
        context["learning_curve"] = build_learning_curve(result, [worst_return_line])
    return context


def _build_variant_table(result: Result) -> ReportTable | None:
    """Build the table of the final return on each entry of `eval_envs`, or else of `client_envs`."""
    eval_envs = result["config"].get("eval_envs")
    variant_kwargs = eval_envs or result["config"]["client_envs"]
    if not variant_kwargs:
        return None
    noun = "held-out version" if eval_envs else "version"
    rows = [
        TableRow(format_setting(env_kwargs), [format_number(mean_return, 2)])
        for env_kwargs, mean_return in zip(variant_kwargs, result["returns"], strict=True)
    ]
    subject = "The first client's policy" if result["config"]["mode"] == "local" else "The policy"
    return ReportTable(f"{subject} on each {noun} of the environment", ["keywords", "return"], [rows])
