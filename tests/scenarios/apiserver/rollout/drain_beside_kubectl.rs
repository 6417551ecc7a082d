//! Compares slotup's drain with kubectl's. Two nodes have the same pods: slotup drains `node-1`,
//! and the real `kubectl drain` drains `node-2`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::rig::{Api, Fleet, Image, Server, pods};

const NODES: [&str; 2] = ["node-1", "node-2"];
const PODS: &str = "/api/v1/namespaces/default/pods";
const BUDGETS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";

/// Returns a pod that an operator manages. The pod's name and its label `group` both end with the
/// name of the node.
fn managed(name: &str, group: &str, node: &str) -> Value {
    let (mut pod, group) = (
        pods::pod(&format!("{name}.{node}"), node),
        format!("{group}.{node}"),
    );
    pod["metadata"]["labels"] = json!({"group": group});
    pod["metadata"]["ownerReferences"] = json!([
        {"apiVersion": "example.test/v1", "kind": "Manager", "name": group, "uid": group, "controller": true}
    ]);
    pod
}

/// Creates a disruption budget that keeps one pod of the group, and waits until the budget counts
/// one healthy pod.
fn protect(fleet: &Fleet, group: &str, node: &str) {
    let name = format!("{group}.{node}");
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"group": name}}});
    let budget = json!({"metadata": {"name": name}, "spec": spec});
    fleet.cluster.api.send("POST", BUDGETS, &budget).unwrap();
    fleet.until("the budget counts", |api| {
        api.get(&format!("{BUDGETS}/{name}"))["status"]["currentHealthy"] == 1
    });
}

fn create(fleet: &Fleet, pod: &Value) {
    fleet.cluster.api.send("POST", PODS, pod).unwrap();
}

fn left_on(api: &Api, node: &str) -> Vec<String> {
    let all = api.list(&format!("{PODS}?fieldSelector=spec.nodeName={node}"));
    let name = |pod: &Value| {
        Some(
            pod["metadata"]["name"]
                .as_str()?
                .split('.')
                .next()?
                .to_owned(),
        )
    };
    all.unwrap().iter().filter_map(name).collect()
}

/// Drains both nodes. Returns, first for slotup and then for kubectl, whether the drain has
/// succeeded and which pods are left.
fn drain_both(fleet: &Fleet, timeout: &str) -> [(bool, Vec<String>); 2] {
    fleet.ask_for(
        &[Image::new("v1.32.1")],
        json!({"drain": {"timeout": timeout}}),
    );
    let slotup = fleet.members[0].board.spawn(&["run"]);
    let limit = format!("--timeout={timeout}");
    let kubectl = fleet
        .cluster
        .kubectl(&["drain", "node-2", "--ignore-daemonsets", &limit]);
    let (slotup, api) = (slotup.finish(), &fleet.cluster.api);
    eprintln!("{}{}", slotup.stderr, kubectl.stderr);
    [
        (
            fleet.members[0].board.reboots() == 1,
            left_on(api, "node-1"),
        ),
        (kubectl.status == Some(0), left_on(api, "node-2")),
    ]
}

/// This imitates Longhorn, which deletes a storage pod's budget once no application uses the pod.
#[test]
fn a_storage_pod_goes_once_its_operator_has_seen_the_application_go() {
    let fleet = Fleet::of(&NODES);
    for node in NODES {
        create(&fleet, &managed("a-storage", "storage", node));
        create(&fleet, &managed("shop", "shop", node));
        protect(&fleet, "storage", node);
    }
    crate::apiserver::status::plan::introduce(&fleet);
    let document = Fleet::upgrade_to(&[Image::new("v1.32.1")], json!({}));
    let plan = crate::apiserver::status::plan::run_plan(&fleet, &document.to_string(), &[])
        .exits(0, "could finish");
    assert!(plan.log().contains("storage.node-1 allows no eviction"));

    fleet.repeat(|api| {
        for node in NODES {
            let users = api.list(&format!("{PODS}?labelSelector=group=shop.{node}"));
            if users.is_some_and(|users| users.is_empty()) {
                api.send("DELETE", &format!("{BUDGETS}/storage.{node}"), &Value::Null);
            }
        }
    });
    assert_eq!(drain_both(&fleet, "3m"), [(true, vec![]), (true, vec![])]);
}

/// This imitates KubeVirt. Its webhook refuses every eviction of a virtual machine, but starts to
/// migrate the machine unless the eviction is a dry run.
#[test]
fn a_webhook_gets_only_real_evictions_and_its_pod_is_waited_for() {
    let fleet = Fleet::of(&NODES);
    let api = fleet.cluster.api.clone();
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let key = identity.signing_key.serialize_der().try_into().unwrap();
    #[allow(deprecated)]
    let tls = rustls::ServerConfig::builder().with_no_client_auth();
    let tls = tls.with_single_cert(vec![identity.cert.der().clone()], key);
    let webhook = Server::start(Some(tls.unwrap()), move |request, reply| {
        let mut review: Value = serde_json::from_str(&request.body).unwrap();
        let asked = review["request"].take();
        let name = asked["name"].as_str().unwrap();
        let path = format!("{PODS}/{name}");
        let is_machine =
            name.starts_with("machine") && api.send("GET", &path, &Value::Null).is_some();
        if is_machine && !request.body.contains("\"All\"") {
            api.send("DELETE", &path, &Value::Null);
        }
        let status = json!({"code": 429, "message": "it is being migrated"});
        review["response"] = json!({"uid": asked["uid"], "allowed": !is_machine, "status": status});
        let body = review.to_string();
        let headers = format!(
            "Content-Type: application/json\r\nContent-Length: {}\r\n",
            body.len()
        );
        reply.head(200, &headers).raw(body.as_bytes());
    });
    fleet.cluster.apply(&json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "machines"},
        "webhooks": [{
            "name": "machines.example.test", "admissionReviewVersions": ["v1"], "sideEffects": "NoneOnDryRun",
            "clientConfig": {"url": webhook.url("/"), "caBundle": BASE64_STANDARD.encode(identity.cert.pem())},
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods/eviction"]}],
        }],
    }));
    let probe =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "probe"}});
    fleet.until("the webhook is asked", |api| {
        api.send("POST", &format!("{PODS}/probe/eviction"), &probe);
        !webhook.requests().is_empty()
    });
    for node in NODES {
        create(&fleet, &managed("machine", "machine", node));
        create(&fleet, &managed("shop", "shop", node));
    }
    assert_eq!(drain_both(&fleet, "3m"), [(true, vec![]), (true, vec![])]);
    let bodies: String = webhook.requests().into_iter().map(|it| it.body).collect();
    assert!(bodies.contains("machine.node-1") && !bodies.contains("\"All\""));
}

#[test]
fn a_ready_pod_that_its_budget_keeps_outlasts_its_unready_siblings() {
    let fleet = Fleet::of(&NODES);
    for node in NODES {
        for name in ["a-unready", "b-unready", "ready"] {
            let mut pod = managed(name, "shop", node);
            if name != "ready" {
                pod["spec"]["containers"][0]["image"] = "absent".into();
            }
            create(&fleet, &pod);
        }
        protect(&fleet, "shop", node);
    }
    let blocked = (false, vec!["ready".to_owned()]);
    assert_eq!(drain_both(&fleet, "6s"), [blocked.clone(), blocked]);
    let message = fleet.until_phase("node-1", "Pending/DrainBlocked");
    assert!(message.contains("ready.node-1"), "{message}");
}

/// In this case slotup differs on purpose from kubectl 1.34, which waits until its timeout.
#[test]
fn a_finished_pod_is_not_waited_for_whatever_its_finalizer_does() {
    let fleet = Fleet::of(&NODES);
    for node in NODES {
        let (mut pod, path) = (managed("job", "job", node), format!("{PODS}/job.{node}"));
        pod["metadata"]["finalizers"] = json!(["example.test/stuck"]);
        create(&fleet, &pod);
        fleet.until("it runs", |api| {
            api.get(&path)["status"]["phase"] == "Running"
        });
        let ended = json!({"status": {"phase": "Succeeded"}});
        fleet
            .cluster
            .api
            .send("PATCH", &format!("{path}/status"), &ended)
            .unwrap();
    }
    assert_eq!(drain_both(&fleet, "6s")[0], (true, vec!["job".to_owned()]));
}
