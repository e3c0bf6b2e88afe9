"""Prints dashboards/repertory.json, built with the types of Grafana's own schema."""

import json
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import (
    BigValueColorMode,
    BigValueGraphMode,
    BigValueTextMode,
    TooltipDisplayMode,
)
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DataSourceRef,
    VariableRefresh,
)

SOURCE = DataSourceRef(type_val="prometheus", uid="${source}")


def gauge(name: str) -> str:
    return f'repertory_{name}{{run="$run"}}'


def rate(name: str) -> str:
    return f"rate({gauge(name)}[$__rate_interval])"


def quantile(share: float) -> str:
    return (
        f"histogram_quantile({share}, sum by (method, le) ({rate('rpc_duration_seconds_bucket')}))"
    )


def number(title: str, expression: str, unit: str = "short", label: str | None = None) -> Any:
    """The present value, or with `label`, the value of that label."""
    query = prometheus.Dataquery().ref_id("A").expr(expression).instant()
    return (
        stat.Panel()
        .title(title)
        .unit(unit)
        .with_target(query.legend_format(f"{{{{{label}}}}}" if label else title))
        .text_mode(BigValueTextMode.NAME if label else BigValueTextMode.VALUE)
        .color_mode(BigValueColorMode.NONE)
        .graph_mode(BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .span(4)
        .height(3)
    )


def graph(title: str, unit: str, description: str, lines: dict[str, str]) -> Any:
    panel = timeseries.Panel().title(title).unit(unit).description(description).span(8).height(7)
    panel.line_width(1).fill_opacity(8)
    panel.legend(common.VizLegendOptions().show_legend(True))
    panel.tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
    for letter, (legend, expression) in zip("ABCD", lines.items(), strict=False):
        panel.with_target(
            prometheus.Dataquery().ref_id(letter).expr(expression).legend_format(legend)
        )
    return panel


# fmt: off
ROWS = {
    "Now": [
        number("Status", gauge("run_info"), label="status"),
        number("Bottleneck", f"{gauge('bottleneck')} == 1", label="role"),
        number("Evaluation return", gauge("eval_return")),
        number("Env steps", gauge("env_steps_total")),
        number("Updates", gauge("updates_total")),
        number("Actors", gauge("actors")),
    ],
    "Learning": [
        graph("Return", "short", "Evaluation has no exploration noise.",
              {"evaluation": gauge("eval_return"), "training": gauge("episode_return")}),
        graph("Success rate", "percentunit", "Episodes whose last info has is_success or success.",
              {"{{phase}}": gauge("success_rate")}),
        graph("Reported by the task", "short", "Each of env.info_keys, at an episode's last step.",
              {"{{key}}: {{phase}}": gauge("task_value")}),
        graph("Entropy", "short", "Of SAC's policy, in nats.", {"entropy": gauge("entropy")}),
        graph("Episode length", "short", "Env steps, over the last 50 training episodes.",
              {"length": gauge("episode_length_steps")}),
        graph("Q value", "short", "It should settle near the discounted return that followed.",
              {"mean Q": gauge("q_value"), "realised": gauge("realized_q_value")}),
        graph("Gradient norm", "short", "Before any clipping.",
              {"{{network}}": gauge("gradient_norm")}),
        graph("Learning rate", "short", "It falls over the run.", {"lr": gauge("learning_rate")}),
        graph("Discount", "short", "With algo.gamma auto, it rises.", {"γ": gauge("discount")}),
        graph("Findings", "short", "`repertory diagnose` has their evidence and remedies.",
              {"{{name}}": gauge("finding")}),
        graph("Return by task", "short", "With env.task_key.",
              {"{{task}}: {{phase}}": gauge("task_return")}),
        graph("Success by task", "percentunit", "With env.task_key.",
              {"{{task}}: {{phase}}": gauge("task_success_rate")}),
        graph("Loss", "short", "Of the latest update.", {"{{network}}": gauge("loss")}),
        graph("Exploration", "short", "Added noise, and what `repertory noise` multiplies it by.",
              {"noise scale": gauge("noise_scale"), "multiplier": gauge("noise_multiplier")}),
        graph("Temperature or clipped mass", "short",
              "SAC's temperature, or the share of a categorical target outside its support.",
              {"{{__name__}}":
               '{__name__=~"repertory_(temperature|clipped_mass_ratio)",run="$run"}'}),
    ],
    "Throughput": [
        graph("Env steps", "ops", "Over all actors.", {"env steps": rate("env_steps_total")}),
        graph("Updates", "ops", "Of the learner.", {"updates": rate("updates_total")}),
        graph("Samples per insert", "short", "Transitions sampled per transition collected.",
              {"ratio": gauge("samples_per_insert")}),
        graph("Time spent waiting", "percentunit",
              "A learner paused by pacing needs more actors. Paused actors are more than it needs.",
              {"{{role}}: {{cause}}": rate("wait_seconds_total")}),
        graph("Policy lag", "short", "Updates by which the actors' weights trail the learner.",
              {"updates": gauge("policy_lag_updates")}),
        graph("Shard call latency", "s", "From a worker's call until the shard's reply.",
              {"{{method}} median": quantile(0.5), "{{method}} 99%": quantile(0.99)}),
    ],
    "Replay buffer": [
        graph("Transitions", "short", "By shard.", {"shard {{shard}}": gauge("replay_rows")}),
        graph("Memory", "bytes", "By shard.", {"shard {{shard}}": gauge("replay_bytes")}),
        graph("Oldest transition", "s", "By shard.",
              {"shard {{shard}}": gauge("replay_age_seconds")}),
    ],
    "Fleet health": [
        graph("Workers", "short", "Pending actors are starting, or waiting for a node.",
              {"actors": gauge("actors"), "pending actors": gauge("pending_actors"),
               "shards up": f"sum({gauge('shard_up')})"}),
        graph("Outside Ray", "short", "Those that `repertory actor` has started.",
              {"{{role}}s": gauge("outside_actors"), "refusals": gauge("outside_refusals_total")}),
        graph("Outside lag", "short", "Of the outside actor that is furthest behind.",
              {"weights, in updates": gauge("outside_lag_updates"),
               "transitions, in seconds": gauge("outside_lag_seconds")}),
        graph("Restarts", "short", "Since the run began.", {"{{role}}": gauge("restarts_total")}),
        graph("Data lost", "short", "Episodes with NaN, and transitions sent to a lost shard.",
              {"episodes": gauge("dropped_episodes_total"),
               "transitions": gauge("lost_rows_total")}),
        graph("Age of saves", "s", "What a crash of the driver, or its disk's loss, would cost.",
              {"checkpoint": gauge("checkpoint_age_seconds"),
               "replay buffer": gauge("replay_save_age_seconds"),
               "mirror": gauge("mirror_age_seconds")}),
        graph("GPU use", "percentunit", "Needs nvidia-ml-py on the learner's node.",
              {"busy": gauge("gpu_utilization_ratio")}),
        graph("GPU memory", "bytes", "Reserved by the learner.",
              {"reserved": gauge("gpu_memory_bytes")}),
    ],
}
# fmt: on


def changes() -> Any:
    """A line in every graph at each change of a setting. Grafana reads its time in milliseconds."""
    marks = dashboard.AnnotationQuery().name("Changes").datasource(SOURCE).enable(True)
    return marks.icon_color("orange").expr(f"1000 * {gauge('last_change_time_seconds')}")


def build() -> str:
    run = dashboard.QueryVariable("run").label("Run").datasource(SOURCE)
    run.query("label_values(repertory_run_info, run)").refresh(
        VariableRefresh.ON_TIME_RANGE_CHANGED
    )
    board = dashboard.Dashboard("Repertory").uid("repertory")
    board.with_variable(dashboard.DatasourceVariable("source").label("Source").type("prometheus"))
    board.with_variable(run)
    board.refresh("5s").time("now-15m", "now").tooltip(DashboardCursorSync.CROSSHAIR)
    board.annotation(changes())
    identity = 0
    for title, panels in ROWS.items():
        board.with_row(dashboard.Row(title).id(identity := identity + 1))
        for panel in panels:
            board.with_panel(panel.datasource(SOURCE).id(identity := identity + 1))
    whole = json.loads(JSONEncoder().encode(board.build()))
    # These belong to the Prometheus source, so the general schema lacks them.
    whole["annotations"]["list"][0] |= {"useValueForTime": True, "titleFormat": "{{setting}}"}
    return json.dumps(whole, sort_keys=True, indent=1)


if __name__ == "__main__":
    print(build())
