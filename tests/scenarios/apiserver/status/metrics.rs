//! Tests the metrics of nodes in a cluster, and the Prometheus alerts that are based on them.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::apiserver::node::update::asked_for;
use crate::local::update::metrics::Samples;
use crate::local::update::metrics::{promtool, samples, samples_in};
use crate::rig::{Board, Fleet, Image, RUN_WITHOUT_WAITING, Running, eventually, pods, tool};

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/board/prometheus/alerts.yaml");

/// Checks with promtool that exactly the `firing` alerts fire, each given with its instance.
///
/// Each of the `boards` has an instance name, the samples that it exports for half an hour, and
/// those that it exports for the next two hours, or `None` if it disappears. The instance `blocked`
/// returns to its first samples at intervals, as a node does that retries its drain.
fn assert_alerts(
    board: &Board,
    boards: &[(&str, &Samples, Option<&Samples>)],
    firing: &[(&str, &str)],
) {
    let mut series = Vec::new();
    for (instance, first, then) in boards {
        let all: Samples = then
            .iter()
            .copied()
            .chain([*first])
            .flat_map(Clone::clone)
            .collect();
        for name in all.keys() {
            let value = |samples: Option<&Samples>, minutes| match samples
                .and_then(|samples| samples.get(name))
            {
                Some(value) => format!("{value}x{minutes}"),
                None => format!("stale _x{minutes}"),
            };
            let labels = format!("{{instance=\"{instance}\"");
            let name_with_labels = match name.split_once('{') {
                Some((metric, rest)) => format!("{metric}{labels},{rest}"),
                None => format!("{name}{labels}}}"),
            };
            let cycle = format!(
                "{} {} ",
                value(*then, 14),
                value(
                    then.map(|_| *first)
                        .filter(|_| *instance == "blocked")
                        .or(*then),
                    4
                )
            );
            series.push(json!({"series": name_with_labels, "values": format!("{} {}", value(Some(first), 29), cycle.repeat(6).trim_end())}));
        }
    }
    let expected = firing.iter().map(|(alert, instance)| json!({"labels": format!("{{alertname=\"{alert}\",instance=\"{instance}\"}}"), "value": 1}));
    let at = |time, samples: Vec<_>| json!({"expr": "count by (alertname, instance) (ALERTS{alertstate=\"firing\"})", "eval_time": time, "exp_samples": samples});
    let test = json!({"interval": "1m", "input_series": series, "promql_expr_test": [at("29m", vec![]), at("140m", expected.collect())]});
    let file = board.write(
        "alerts-test.yaml",
        json!({"rule_files": [RULES], "tests": [test]}).to_string(),
    );
    Running::start(promtool().args(["test", "rules", &file]))
        .finish()
        .exits(0, "SUCCESS");
}

#[track_caller]
fn assert_set(samples: &Samples, series: &[&str]) {
    for one in series {
        assert_eq!(samples.get(*one), Some(&1), "{one} in {samples:#?}");
    }
}

#[test]
fn the_file_and_the_command_follow_an_update() {
    let image = Image::new("v1.32.1");
    let (board, cluster, server) = asked_for(&image);
    let file = board.path("run/collector/slotup.prom");
    board.configure(json!({"metrics": {"file": file}, "compatible": "a \"b\"\n\\"}));
    assert!(
        !samples(&board)
            .iter()
            .any(|(series, value)| series.starts_with("slotup_phase") && *value > 0)
    );
    board.slotup(&["run", "--dry-run"]).ok();
    assert!(fs::metadata(&file).is_err());

    cluster.edit_spec(json!({"paused": true}));
    let run = board.spawn(&["run", "--watch"]).until("paused");
    eventually("the time in the phase goes on", || {
        let text = fs::read_to_string(&file).unwrap();
        !text.contains("slotup_phase_duration_seconds 0")
    });
    let listening = tool(
        "sh",
        &[
            "-c",
            &format!(
                "ls -l /proc/{}/fd | grep -o 'socket:.*' | tr -dc '0-9\n' | grep -wFf - /proc/net/tcp /proc/net/tcp6",
                run.child.id()
            ),
        ],
    );
    assert!(!listening.contains(" 0A "), "{listening}");
    run.terminate().ok();
    board.slotup(&RUN_WITHOUT_WAITING).exits(0, "paused");
    let paused = samples(&board);
    assert_set(
        &paused,
        &[
            r#"slotup_phase{phase="Pending"}"#,
            r#"slotup_reason{reason="Paused"}"#,
            r#"slotup_target_info{version="v1.32.1"}"#,
        ],
    );
    assert!(paused["slotup_phase_duration_seconds"] >= 10);

    cluster.edit_spec(json!({"paused": false}));
    board.slotup(&["run"]).exits(0, "rebooting");
    for armed in [samples_in(&file), samples(&board)] {
        assert_set(
            &armed,
            &[
                r#"slotup_phase{phase="Rebooting"}"#,
                r#"slotup_slot_info{slot="b",state="trial",version="v1.32.1",reason=""}"#,
            ],
        );
        assert_eq!(
            armed["slotup_fetched_bytes_total"],
            server.bytes_sent() as u64
        );
        assert_eq!(
            armed["slotup_written_bytes_total"].div_ceil(4096),
            (image.bytes.len() as u64).div_ceil(4096)
        );
    }
    assert_eq!(
        fs::metadata(&file).unwrap().permissions().mode() & 0o777,
        0o644
    );
    assert_eq!(
        fs::read_dir(board.path("run/collector")).unwrap().count(),
        1
    );

    cluster.boot(&board);
    board.slotup(&["run"]).exits(0, "up to date");
    board.slotup(&["hold", "on"]).ok();
    let done = samples_in(&file);
    assert_set(
        &done,
        &[r#"slotup_phase{phase="Completed"}"#, "slotup_hold"],
    );
    assert!(
        done.keys()
            .any(|series| series.starts_with(r#"slotup_info{version="v1.32.1",slot="b""#))
    );
    assert_eq!(done["slotup_fetched_bytes_total"], 0);
}

#[test]
fn the_alerts_fire_on_what_real_nodes_say_and_not_on_those_that_are_well() {
    Running::start(promtool().args(["check", "rules", RULES]))
        .finish()
        .exits(0, "6 rules");
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, first, second) = (&fleet.cluster, &fleet.members[0], &fleet.members[1]);
    let after = |board: &Board, words| {
        let outcome = board.slotup(&RUN_WITHOUT_WAITING);
        assert!(
            format!(
                "{}{}",
                String::from_utf8_lossy(&outcome.stdout),
                outcome.stderr
            )
            .contains(words),
            "{}",
            outcome.stderr
        );
        samples(board)
    };
    fleet.ask_for(&[Image::new("v1.32.0")], json!({}));
    let completed = after(&first.board, "up to date");
    fleet.ask_for(&[Image::unhealthy("v1.32.1")], json!({}));
    cluster.apply(&pods::pod("stray", "node-2"));
    let blocked = after(&second.board, "no controller");
    let rebooting = after(&first.board, "rebooting");
    let waiting = after(&second.board, "waiting for a lock");
    first.board.configure(json!({"health": {"timeout": "0s"}}));
    first.boot(&cluster.api);
    after(&first.board, "failed its trial");
    first.boot(&cluster.api);
    let rolled_back = after(&first.board, "is bad");
    let halted = after(&second.board, "failed lock");
    fleet.ask_for(&[Image::new("v1.32.2")], json!({"soak": {"canary": "1h"}}));
    after(&first.board, "rebooting");
    first
        .board
        .configure(json!({"health": {"minUptime": "0s"}}));
    first.boot(&cluster.api);
    let soaking = after(&first.board, "the soak has");

    assert_alerts(
        &first.board,
        &[
            ("updated", &rebooting, Some(&completed)),
            ("recovered", &blocked, Some(&completed)),
            ("waiting", &completed, Some(&waiting)),
            ("retired", &completed, None),
            ("halted", &waiting, Some(&halted)),
            ("rolled-back", &rebooting, Some(&rolled_back)),
            ("blocked", &waiting, Some(&blocked)),
            ("hanging", &waiting, Some(&rebooting)),
            ("lost", &rebooting, None),
            ("lost-unseen", &waiting, None),
            ("unwatched", &waiting, Some(&soaking)),
        ],
        &[
            ("SlotupRolloutHalted", "halted"),
            ("SlotupNodeRolledBack", "rolled-back"),
            ("SlotupNodeStuck", "blocked"),
            ("SlotupNodeStuck", "hanging"),
            ("SlotupNodeStuck", "unwatched"),
            ("SlotupNodeLost", "lost"),
            ("SlotupNodeLost", "lost-unseen"),
        ],
    );
}
