//! Policies, as far as they are enforced: they give exchanges an alternate exchange.

use super::arguments::ALTERNATE_EXCHANGE;
use super::{Result, Topology, VhostId};
use fancy_regex::{Regex, RegexBuilder};
use ringway_ipc::{Exchange, Refusal};
use std::sync::Arc;

/// Each new exchange is matched against all of its virtual host's policies, so these bound the cost of one.
const MAX_POLICIES: usize = 1_000;
const MAX_PATTERN_BYTES: usize = 4_096;
const MAX_COMPILED_BYTES: usize = 1 << 20;
const MAX_BACKTRACKS: usize = 100_000;

/// A policy that applies to exchanges. One without an alternate exchange still outranks those below it.
pub(super) struct Policy {
    pattern: Regex,
    priority: i64,
    alternate: Option<Arc<str>>,
}

impl Policy {
    pub fn new(pattern: &str, priority: i64, alternate: Option<&str>) -> Result<Policy> {
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err(Refusal::Invalid(format!("the pattern is over {MAX_PATTERN_BYTES} bytes long: shorten it")));
        }
        let compiled =
            RegexBuilder::new(pattern).backtrack_limit(MAX_BACKTRACKS).delegate_size_limit(MAX_COMPILED_BYTES).build();
        let pattern = compiled.map_err(|cause| {
            Refusal::Invalid(format!(
                "the pattern {pattern:?} is not a usable regular expression: {:?}",
                cause.to_string()
            ))
        })?;
        Ok(Policy { pattern, priority, alternate: alternate.map(Arc::from) })
    }
}

impl Topology {
    /// Adds, replaces or removes a policy. Exchanges that exist follow at [`Topology::apply_policies`].
    pub(super) fn set_policy(&mut self, vhost: VhostId, name: &str, policy: Option<Policy>) -> Result<()> {
        let policies = &mut self.vhost_mut(vhost).policies;
        policies.remove(name);
        let Some(policy) = policy else { return Ok(()) };
        if policies.len() == MAX_POLICIES {
            return Err(Refusal::Invalid(format!(
                "a virtual host may have at most {MAX_POLICIES} policies that apply to exchanges: merge some, or set \
                 their \"apply-to\" to \"queues\""
            )));
        }
        policies.insert(name.into(), Arc::new(policy));
        Ok(())
    }

    /// Chooses every exchange's alternate afresh. It can fail part of the way, so it is for a draft only.
    pub(super) fn apply_policies(&mut self, vhost: VhostId) -> Result<()> {
        let named = self.exchanges(vhost).filter(|(_, exchange)| !exchange.name.is_empty());
        let alternates = named.map(|(id, exchange)| Ok((id, self.alternate_for(vhost, exchange)?)));
        for (id, alternate) in alternates.collect::<Result<Vec<_>>>()? {
            self.set_alternate(id, alternate);
        }
        Ok(())
    }

    /// The exchange's own argument wins over any policy.
    pub(super) fn alternate_for(&self, vhost: VhostId, exchange: &Exchange) -> Result<Option<Arc<str>>> {
        let alternate = match exchange.arguments.get(ALTERNATE_EXCHANGE) {
            Some(own) => own.as_str().map(Arc::from),
            None => self.policy_for(vhost, &exchange.name)?.and_then(|policy| policy.alternate.clone()),
        };
        Ok(alternate.filter(|name| !name.is_empty()))
    }

    /// The matching policy of the highest priority, and among equals the first by name.
    fn policy_for(&self, vhost: VhostId, exchange: &str) -> Result<Option<&Policy>> {
        let mut best: Option<&Policy> = None;
        for (name, policy) in &self.vhost(vhost).policies {
            let too_slow = |_| {
                Refusal::Invalid(format!(
                    "the pattern of policy {name:?} backtracks over {MAX_BACKTRACKS} times on exchange {exchange:?}: \
                     import the policy with a simpler pattern"
                ))
            };
            if best.is_none_or(|best| policy.priority > best.priority)
                && policy.pattern.is_match(exchange).map_err(too_slow)?
            {
                best = Some(policy);
            }
        }
        Ok(best)
    }
}
