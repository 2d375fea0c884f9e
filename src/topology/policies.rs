//! Policies and operator policies: which one applies to an exchange or a queue, and what it gives.

use super::arguments::{self, ALTERNATE_EXCHANGE, QUEUE_TYPE};
use super::json::value_from_json;
use super::rules::Terms;
use super::{Change, QueueId, QueueRules, Result, Topology, VhostId, is_retainer_name};
use fancy_regex::{Regex, RegexBuilder};
use ringway_ipc::{Exchange, Limit, Queue, Refusal, Table};
use serde_json::{Map, Value as Json};
use std::sync::Arc;

/// Each new exchange or queue is matched against all of its virtual host's policies, so these bound the cost of one.
const MAX_POLICIES: usize = 1_000;
const MAX_PATTERN_BYTES: usize = 4_096;
const MAX_COMPILED_BYTES: usize = 1 << 20;
const MAX_BACKTRACKS: usize = 100_000;

/// The arguments that a policy may set, under their names without `x-`. An operator policy may set the first five.
const SETTABLE: [&str; 8] = [
    arguments::MESSAGE_TTL,
    arguments::EXPIRES,
    arguments::MAX_LENGTH,
    arguments::MAX_LENGTH_BYTES,
    arguments::OVERFLOW,
    arguments::DEAD_LETTER_EXCHANGE,
    arguments::DEAD_LETTER_KEY,
    arguments::ROUTER,
];

/// An operator policy applies beside the ordinary one, and only to queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tier {
    Ordinary,
    Operator,
}

/// What a policy can apply to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Subject {
    Exchange,
    Classic,
    Quorum,
    Stream,
}

impl Subject {
    fn covered_by(apply_to: &str) -> Result<&'static [Subject]> {
        use Subject::{Classic, Exchange, Quorum, Stream};
        Ok(match apply_to {
            "all" => &[Exchange, Classic, Quorum, Stream],
            "exchanges" => &[Exchange],
            "queues" => &[Classic, Quorum, Stream],
            "classic_queues" => &[Classic],
            "quorum_queues" => &[Quorum],
            "streams" => &[Stream],
            other => {
                return Err(Refusal::Invalid(format!(
                    "unknown apply-to {other:?}: use all, exchanges, queues, classic_queues, quorum_queues or streams"
                )));
            }
        })
    }

    fn of(queue: &Queue) -> Subject {
        match queue.arguments.get(QUEUE_TYPE).as_ref().and_then(|kind| kind.as_str()) {
            Some("quorum") => Subject::Quorum,
            Some("stream") => Subject::Stream,
            _ => Subject::Classic,
        }
    }

    /// RabbitMQ passes over a whole policy if it has a key that the queue's type lacks.
    fn lacks(self, key: &str) -> bool {
        use Subject::{Classic, Quorum, Stream};
        let types_without: &[Subject] = match key {
            "max-age" | "stream-max-segment-size-bytes" | "initial-cluster-size" => &[Classic, Quorum],
            "delivery-limit" | "dead-letter-strategy" | "target-group-size" => &[Classic, Stream],
            "max-in-memory-length" | "max-in-memory-bytes" => &[Classic, Stream],
            "max-priority" | "queue-mode" | "queue-master-locator" => &[Quorum, Stream],
            "expires" | "message-ttl" | "max-length" | "overflow" => &[Stream],
            "dead-letter-exchange" | "dead-letter-routing-key" => &[Stream],
            _ => &[],
        };
        types_without.contains(&self)
    }
}

/// A policy as a definitions file gives it.
pub(super) struct PolicyText<'a> {
    pub name: &'a str,
    pub pattern: &'a str,
    pub priority: i64,
    pub apply_to: &'a str,
    pub definition: &'a Map<String, Json>,
}

/// A policy that is ready to apply. One that sets nothing still outranks those below it.
pub(super) struct Policy {
    name: String,
    tier: Tier,
    pattern: Regex,
    priority: i64,
    subjects: Vec<Subject>,
    alternate: Option<Arc<str>>,
    terms: Terms,
    /// Its keys that have no effect.
    pub unenforced: Vec<String>,
}

impl Policy {
    pub fn new(tier: Tier, text: PolicyText<'_>) -> Result<Policy> {
        let mut subjects = Subject::covered_by(text.apply_to)?.to_vec();
        subjects.retain(|&subject| tier == Tier::Ordinary || subject != Subject::Exchange);
        subjects.retain(|subject| !text.definition.keys().any(|key| subject.lacks(key)));
        let settable = if tier == Tier::Ordinary { &SETTABLE[..] } else { &SETTABLE[..5] };
        let (mut alternate, mut terms, mut unenforced) = (None, Table::new(), Vec::new());
        for (key, value) in text.definition {
            let takes_effect = if let Some(argument) = settable.iter().find(|argument| argument[2..] == *key) {
                let value = value_from_json(value)?;
                arguments::check_policy_value(argument, value.clone())?;
                terms.push(argument, value).expect("a number or a name fits in a table");
                subjects.iter().any(|&subject| subject != Subject::Exchange)
            } else if key == ALTERNATE_EXCHANGE {
                let name = value.as_str().ok_or_else(|| Refusal::Invalid(format!("{key:?} must be text in quotes")))?;
                Limit::check_name(name)?;
                alternate = Some(name.into());
                subjects.contains(&Subject::Exchange)
            } else {
                false
            };
            unenforced.extend((!takes_effect).then(|| key.clone()));
        }
        let (name, pattern, terms) = (text.name.into(), compile(text.pattern)?, Terms::read(&terms));
        Ok(Policy { name, tier, pattern, priority: text.priority, subjects, alternate, terms, unenforced })
    }
}

fn compile(pattern: &str) -> Result<Regex> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(Refusal::Invalid(format!("the pattern is over {MAX_PATTERN_BYTES} bytes long: shorten it")));
    }
    let compiled =
        RegexBuilder::new(pattern).backtrack_limit(MAX_BACKTRACKS).delegate_size_limit(MAX_COMPILED_BYTES).build();
    compiled.map_err(|cause| {
        Refusal::Invalid(format!("the pattern {pattern:?} is not a usable regular expression: {:?}", cause.to_string()))
    })
}

/// The policies that apply to a queue, and the rules that result.
#[derive(Clone)]
pub(super) struct Governance {
    pub rules: Arc<QueueRules>,
    router: Option<u64>,
    policy: Option<Arc<Policy>>,
    operator_policy: Option<Arc<Policy>>,
}

impl Topology {
    /// The rules of a queue that exists.
    pub fn queue_rules(&self, id: QueueId) -> &Arc<QueueRules> {
        &self.queue_node(id).governance.rules
    }

    /// The router that a queue's argument or policy asks for. The daemon may have fewer.
    pub fn wanted_router(&self, id: QueueId) -> Option<usize> {
        self.queues.get(id.0 as usize)?.governance.router.map(|router| router as usize)
    }

    /// The names of the policy and the operator policy that apply to a queue that exists.
    pub fn queue_policies(&self, id: QueueId) -> (Option<&str>, Option<&str>) {
        let Governance { policy, operator_policy, .. } = &self.queue_node(id).governance;
        [policy, operator_policy].map(|policy| policy.as_ref().map(|policy| &*policy.name)).into()
    }

    /// Adds or replaces a policy. What exists follows at [`Topology::apply_policies`].
    pub(super) fn set_policy(&mut self, vhost: VhostId, policy: Policy) -> Result<()> {
        let policies = &mut self.vhost_mut(vhost).policies[policy.tier as usize];
        if policies.len() == MAX_POLICIES && !policies.contains_key(&policy.name) {
            return Err(Refusal::Invalid(format!(
                "a virtual host may have at most {MAX_POLICIES} policies, and as many operator policies: merge some"
            )));
        }
        policies.insert(policy.name.clone(), Arc::new(policy));
        Ok(())
    }

    /// Matches every exchange and queue afresh. It can fail part of the way, so it is for a draft only.
    pub(super) fn apply_policies(&mut self, vhost: VhostId) -> Result<()> {
        let named = self.exchanges(vhost).filter(|(_, exchange)| !exchange.name.is_empty());
        let alternates = named.map(|(id, exchange)| Ok((id, self.alternate_for(vhost, exchange)?)));
        for (id, alternate) in alternates.collect::<Result<Vec<_>>>()? {
            self.set_alternate(id, alternate);
        }
        for id in Vec::from_iter(self.queues(vhost).map(|(id, _)| id)) {
            let governance = self.governance_for(vhost, &self.queue_node(id).declared)?;
            if governance.rules != *self.queue_rules(id) {
                self.changes.push(Change::SetQueueRules { id, rules: governance.rules.clone() });
            }
            self.queues[id.0 as usize].governance = governance;
        }
        Ok(())
    }

    /// The exchange's own argument wins over any policy.
    pub(super) fn alternate_for(&self, vhost: VhostId, exchange: &Exchange) -> Result<Option<Arc<str>>> {
        let alternate = match exchange.arguments.get(ALTERNATE_EXCHANGE) {
            Some(own) => own.as_str().map(Arc::from),
            None => self
                .policy_for(vhost, Tier::Ordinary, Subject::Exchange, &exchange.name)?
                .and_then(|policy| policy.alternate.clone()),
        };
        Ok(alternate.filter(|name| !name.is_empty()))
    }

    pub(super) fn governance_for(&self, vhost: VhostId, queue: &Queue) -> Result<Governance> {
        let best = |tier| self.policy_for(vhost, tier, Subject::of(queue), &queue.name);
        let (policy, operator_policy) = (best(Tier::Ordinary)?.cloned(), best(Tier::Operator)?.cloned());
        let terms_of = |policy: &Option<Arc<Policy>>| policy.as_ref().map(|it| it.terms.clone()).unwrap_or_default();
        let terms = terms_of(&operator_policy).over(terms_of(&policy));
        // A retainer lives as long as its exchange, and holds only copies.
        let terms = if is_retainer_name(&queue.name) { terms.limits_only() } else { terms };
        let router = Terms::read(&queue.arguments).router.or(terms.router);
        Ok(Governance { rules: QueueRules::new(&queue.arguments, terms), router, policy, operator_policy })
    }

    /// The matching policy of the highest priority, and among equals the first by name.
    fn policy_for(&self, vhost: VhostId, tier: Tier, subject: Subject, name: &str) -> Result<Option<&Arc<Policy>>> {
        let mut best: Option<&Arc<Policy>> = None;
        for policy in self.vhost(vhost).policies[tier as usize].values() {
            let too_slow = |_| {
                Refusal::Invalid(format!(
                    "the pattern of policy {:?} backtracks over {MAX_BACKTRACKS} times on the name {name:?}: import \
                     the policy with a simpler pattern",
                    policy.name
                ))
            };
            if policy.subjects.contains(&subject)
                && best.is_none_or(|best| policy.priority > best.priority)
                && policy.pattern.is_match(name).map_err(too_slow)?
            {
                best = Some(policy);
            }
        }
        Ok(best)
    }
}
