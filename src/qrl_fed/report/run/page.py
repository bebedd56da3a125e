"""Renders a run's page, from the variables of run.html and those of the task's presenter."""

from pathlib import Path

from qrl_fed.common.errors import InputError
from qrl_fed.common.records import Result
from qrl_fed.protocol.presenter import PageOptions
from qrl_fed.report.components.glossary import explain_table_terms, explain_terms
from qrl_fed.report.formatting import (
    describe_outcome,
    describe_run_details,
    describe_value_network,
    format_edge_totals,
    format_model_name,
    get_task,
)
from qrl_fed.report.reproduce import build_reproduce_command
from qrl_fed.report.run.charts import build_client_charts, build_dials, build_learning_curve
from qrl_fed.report.run.clients import build_client_score_chart, build_client_table
from qrl_fed.report.run.participation import build_missing_replies_table, describe_missing_replies, explain_reasons
from qrl_fed.report.scores import build_run_table
from qrl_fed.report.templating import list_data_warnings, render_template


def render_run_page(result: Result, run_directory: Path, options: PageOptions) -> str:
    config = result["config"]
    presenter = get_task(config).presenter
    if options.show_trajectories and not presenter.has_map:
        raise InputError(f"--show-trajectories needs a taxi run, and {run_directory} has task = {config['task']!r}")
    context = build_run_context(result, run_directory) | presenter.build_page_context(result, run_directory, options)
    return render_template(presenter.template_name, context, presenter.template_package)


def build_run_context(result: Result, run_directory: Path) -> dict[str, object]:
    """Compute the variables of run.html. `TaskPresenter.build_page_context` may replace any of them."""
    config = result["config"]
    metric = get_task(config).metric
    headline, baseline_comparison = describe_outcome(result)
    score_table = build_run_table(result)
    missing_replies_table = build_missing_replies_table(result)
    missing_reasons = missing_replies_table.headings if missing_replies_table else []
    return {
        "result": result,
        "config": config,
        "data": result["data"],
        "model": result["model"],
        "round_count": result["rounds"][-1]["round"],
        "model_name": format_model_name(config),
        "source_name": result["data"]["source"],
        "data_warnings": list_data_warnings([(result["data"], config)]),
        "headline": headline,
        "baseline_comparison": baseline_comparison,
        "outcome_glossary": explain_terms([metric], config),
        "learning_curve": build_learning_curve(result),
        "score_table": score_table,
        "score_glossary": explain_table_terms(score_table, config, excluded=[metric]),
        "run_details": list(describe_run_details(result)),
        "edge_totals": format_edge_totals(result),
        "participation_summary": describe_missing_replies(result),
        "availability_note": "",
        "missing_replies_table": missing_replies_table,
        "missing_replies_glossary": explain_reasons(result, missing_reasons),
        "value_network_note": describe_value_network(result["model"].get("value_network_parameters")),
        "client_charts": build_client_charts(result),
        "client_table": build_client_table(result),
        "client_score_chart": build_client_score_chart(result),
        "traffic_note": "",
        "dials": build_dials(result),
        "reproduce_command": build_reproduce_command(result, run_directory),
    }
