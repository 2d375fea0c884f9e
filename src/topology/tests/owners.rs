//! Queues that belong to a connection or to an exchange.

use super::*;

const OTHER: u64 = 2;

fn queue_names(topology: &Topology) -> Vec<&str> {
    topology.queues(ROOT).map(|(_, queue)| &*queue.name).collect()
}

#[test]
fn an_empty_name_gets_a_new_one_that_cannot_be_declared() {
    let mut topology = topology();
    let [first, second] = [(); 2].map(|()| topology.declare_queue(ROOT, Queue::temporary(), ME).unwrap());
    assert!(first.name.starts_with("amq.gen-") && first.name != second.name, "{first:?}");
    assert_eq!(topology.queue_for(ROOT, &first.name, ME), Ok(first.id));
    assert!(matches!(topology.declare_queue(ROOT, Queue::new(first.name).exclusive(), ME), Err(Refusal::Reserved(_))));
}

#[test]
fn an_exclusive_queue_locks_out_other_connections() {
    let (mut topology, queue) = (topology(), Queue::new("q").exclusive());
    let binding = || Binding::to_queue("amq.direct", "q", "k");
    topology.declare_queue(ROOT, queue.clone(), ME).unwrap();
    topology.declare_queue(ROOT, queue.clone().transient(), ME).unwrap();
    topology.declare_queue(ROOT, Queue::new("shared"), ME).unwrap();
    topology.bind(ROOT, binding(), ME).unwrap();
    for outcome in [
        topology.declare_queue(ROOT, queue, OTHER).map(drop),
        topology.declare_queue(ROOT, Queue::new("q").transient(), ME).map(drop),
        topology.declare_queue(ROOT, Queue::new("shared").exclusive(), ME).map(drop),
        topology.queue_for(ROOT, "q", OTHER).map(drop),
        topology.bind(ROOT, binding(), OTHER),
        topology.unbind(ROOT, binding(), OTHER).map(drop),
    ] {
        assert!(matches!(outcome, Err(Refusal::Locked(_))), "{outcome:?}");
    }
    assert!(topology.queue_for(ROOT, "shared", OTHER).is_ok());
}

#[test]
fn only_its_own_exclusive_queues_go_with_a_connection() {
    let mut topology = topology();
    let deleted = topology.declare_queue(ROOT, Queue::temporary(), ME).unwrap().id;
    topology.delete_queue(deleted);
    assert_eq!(topology.declare_queue(ROOT, Queue::new("shared"), ME).unwrap().id, deleted);
    for (name, owner) in [("a", ME), ("b", OTHER), ("c", ME)] {
        topology.declare_queue(ROOT, Queue::new(name).exclusive(), owner).unwrap();
    }
    topology.declare_exchange(ROOT, auto_delete("x")).unwrap();
    topology.bind(ROOT, Binding::to_queue("x", "c", ""), ME).unwrap();
    topology.delete_queues_of(ME);
    assert_eq!((queue_names(&topology), topology.declared_exchange_count()), (vec!["b", "shared"], 0));
}

#[test]
fn definitions_leave_exclusive_queues_alone() {
    let mut topology = topology();
    let empty = topology.export();
    topology.declare_queue(ROOT, Queue::new("q").exclusive(), ME).unwrap();
    topology.bind(ROOT, Binding::to_queue("amq.direct", "q", "k"), ME).unwrap();
    let file = json!({"queues": [{"name": "q"}], "bindings": [{"source": "amq.topic", "destination": "q"}]});
    let report = topology.import(&file.to_string(), "/", false).unwrap();
    assert_eq!(report.warnings.iter().filter(|line| line.contains("exclusive")).count(), 2, "{report:?}");
    assert_eq!((report.queues, topology.bindings(ROOT).len(), topology.export()), (0, 1, empty));
}

#[test]
fn a_retainer_comes_and_goes_only_with_its_exchange() {
    let mut topology = topology();
    topology.declare_exchange(ROOT, Exchange::new("x", Topic).retaining()).unwrap();
    let id = topology.retainer(topology.exchange_id(ROOT, "x").unwrap()).unwrap();
    assert_eq!(topology.queue_for(ROOT, "amq.retained.x", ME), Ok(id));
    for outcome in [topology.check_consumable(id), topology.bind(ROOT, ("x", "amq.retained.x", "#").into(), ME)] {
        assert!(matches!(outcome, Err(Refusal::Reserved(_))), "{outcome:?}");
    }
    assert!(matches!(topology.declare_exchange(ROOT, Exchange::new("x", Topic)), Err(Refusal::Conflict(_))));
    topology.delete_queue(id);
    assert_eq!(queue_names(&topology), ["amq.retained.x"]);
    assert!(!topology.export().contains("amq.retained"));
    topology.delete_exchange(ROOT, "x", true).unwrap();
    assert!(queue_names(&topology).is_empty());
}

#[test]
fn retainers_of_long_names_that_begin_alike_stay_apart() {
    let mut topology = topology();
    let long = |last| format!("{}{last}", "é".repeat(127));
    topology.declare_exchange(ROOT, Exchange::new(long('a'), Topic).retaining()).unwrap();
    topology.declare_exchange(ROOT, Exchange::new(long('b'), Topic).retaining()).unwrap();
    let taken = queue_names(&topology)[0].strip_prefix("amq.retained.").unwrap().to_owned();
    topology.declare_exchange(ROOT, Exchange::new(taken, Topic).retaining()).unwrap();
    assert_eq!(queue_names(&topology).iter().filter(|name| name.len() <= 255).count(), 3);
}

#[test]
fn an_exchange_whose_retainer_is_over_the_limit_is_not_added() {
    let mut topology = Topology::new(Limits { max_queues: 0, ..Limits::default() });
    assert!(matches!(topology.declare_exchange(ROOT, Exchange::new("x", Topic).retaining()), Err(Refusal::Limit(_))));
    assert_eq!(topology.declared_exchange_count(), 0);
}
