"""The Gymnasium task's texts and page."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from qrl_fed.common.records import (
    DataSummary,
    Result,
    ReturnComparison,
    ScoreStatistics,
    Truncation,
    list_trained_rounds,
)
from qrl_fed.common.text import format_count
from qrl_fed.protocol.presenter import PageOptions, ScoreColumn, StoredConfig, TaskPresenter, TrainingEffect

SIGNIFICANCE_LEVEL = 0.05
# By key of `Truncation["truncated"]`.
_POLICY_NAMES = {"policy": "the trained policy", "untrained": "the untrained policy", "random": "random actions"}
_DEFINITIONS = {
    "return": "The sum of an episode's rewards, as a mean over episodes that no client trained on. Higher is better.",
    "worst return": "The return on the version of the environment where it is lowest.",
    "random policy": "Picks every action at random.",
}


class GymPresenter(TaskPresenter):
    """Results of earlier releases have no `comparisons`, so their conclusions rest on the mean returns alone."""

    template_package = "qrl_fed.tasks.gym.report"
    template_name = "gym_run.html"
    policy_purpose = "chooses the actions in a Gymnasium environment"
    score_columns: ClassVar[Mapping[str, ScoreColumn]] = {"worst_return": ScoreColumn("worst return", 2)}

    def format_task_name(self, data: DataSummary, config: StoredConfig) -> str:
        if eval_envs := config.get("eval_envs"):
            return f"{data['source']}, scored on {format_count(len(eval_envs), 'held-out version')}"
        return data["source"]

    def get_baseline_label(self, name: str, *, short: bool = False) -> str:
        return f"{name} policy"

    def select_score_columns(self, scores: Sequence[ScoreStatistics]) -> Mapping[str, ScoreColumn]:
        """Omit the worst return if it only repeats the mean, as it does with a single variant."""
        if all(score.get("worst_return") == score["return"] for score in scores):
            return {}
        return self.score_columns

    def get_glossary(self, config: StoredConfig) -> dict[str, str]:
        return _DEFINITIONS

    def assess_training(self, result: Result) -> TrainingEffect:
        comparison = result.get("comparisons", {}).get("untrained")
        if comparison is None:
            return super().assess_training(result)
        if not _is_significant(comparison):
            return "not significant"
        return "better" if comparison["difference"] > 0 else "worse"

    def compare_with_baselines(self, result: Result, has_improved: bool) -> str:
        random_return = result["baselines"]["random"]["return"]
        comparison = result.get("comparisons", {}).get("random")
        if result["rounds"][-1]["return"] <= random_return:
            relation = "is no better than"
        elif comparison is None or (_is_significant(comparison) and comparison["difference"] > 0):
            relation = "beats"
        else:
            relation = "is not significantly better than"
        return f"The policy {relation} random actions, whose return is {random_return:z,.2f}."

    def describe_evaluation(self, result: Result) -> str:
        episodes = format_count(result["config"]["eval_episodes"], "episode")
        if result["config"].get("eval_envs"):
            episodes += " of each entry of eval_envs"
        elif len(result["returns"]) > 1:
            episodes += " of each version"
        return f"The last round is scored on {episodes}."

    def iter_run_details(self, result: Result) -> Iterator[str]:
        rounds = list_trained_rounds(result)
        if step_count := sum(record.get("steps", 0) for record in rounds):
            episode_count = sum(record["episodes"] for record in rounds)
            yield f"The clients played {format_count(episode_count, 'episode')}, of {step_count:,} steps in all."
        if "truncation" in result:
            yield _describe_truncation(result["truncation"])

    def build_page_context(self, result: Result, run_directory: Path, options: PageOptions) -> dict[str, object]:
        from qrl_fed.tasks.gym.report.page import build_gym_context

        return build_gym_context(result)


def _is_significant(comparison: ReturnComparison) -> bool:
    return comparison["p"] < SIGNIFICANCE_LEVEL


def _describe_truncation(truncation: Truncation) -> str:
    counts = ", ".join(
        f"{truncated_count:,} of {truncation['episodes'][name]:,} with {_POLICY_NAMES[name]}"
        for name, truncated_count in truncation["truncated"].items()
    )
    return (
        f"Evaluation episodes were truncated at {truncation['step_limit']:,} steps: {counts}. "
        "Training episodes have the same limit. Set max_episode_steps to change it."
    )
