//! The trie that holds topic patterns and header conditions.
//!
//! A binding is a path of labels. Its first label is its exchange's id, so one trie serves all
//! exchanges of a type, and one that has no bindings takes no room.

use super::growth::make_room;
use super::split_map::SplitMap;
use super::targets::TargetSet;
use crate::topology::Target;
use ringway_ipc::shm::memory::prefetch_value;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

pub type Label = u32;

/// Reused once its node is pruned.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Debug)]
pub struct NodeId(NonZeroU32);

impl NodeId {
    const fn at(index: usize) -> NodeId {
        NodeId(NonZeroU32::MIN.saturating_add(index as u32))
    }

    #[inline(always)]
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// A label that leads on from a node or a state. As a pair it would be hashed by two stores and one
/// load, which has to wait for every cache miss before it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(Rust, packed(4))]
pub struct Way(u64);

impl Way {
    #[inline(always)]
    pub fn new(from: u32, label: Label) -> Way {
        Way(u64::from(from) << 32 | u64::from(label))
    }
}

/// Where all paths start. It is never pruned.
pub const ROOT: NodeId = NodeId::at(0);

#[derive(Default)]
pub struct Node<Extra> {
    /// Those of the bindings that end here.
    pub targets: TargetSet,
    pub children: u32,
    /// One of its branches. Most nodes have no other, and so lead on without a look-up.
    pub first: (Label, Option<NodeId>),
    pub extra: Extra,
}

/// A node, and the way to it.
#[derive(Clone, Copy)]
pub struct Branch {
    pub parent: NodeId,
    pub label: Label,
    pub child: NodeId,
}

/// What adding or removing a binding did.
pub struct Edit {
    /// The node whose targets changed.
    pub end: NodeId,
    /// The branches that grew, from the top, or were pruned, from the bottom.
    pub branches: Vec<Branch>,
}

pub struct Trie<Extra> {
    nodes: Vec<Node<Extra>>,
    pruned: Vec<NodeId>,
    /// All but each node's `first`.
    branches: SplitMap<Way, NodeId>,
}

impl<Extra: Default> Default for Trie<Extra> {
    fn default() -> Trie<Extra> {
        Trie { nodes: vec![Node::default()], pruned: Vec::new(), branches: SplitMap::default() }
    }
}

impl<Extra: Default> Trie<Extra> {
    #[inline]
    pub fn child(&self, parent: NodeId, label: Label) -> Option<NodeId> {
        match self[parent] {
            Node { first: (first, Some(child)), .. } if first == label => Some(child),
            Node { first, children, .. } if children > first.1.is_some().into() => self.further_child(parent, label),
            _ => None,
        }
    }

    /// A child other than the node's `first`.
    #[inline(always)]
    pub fn further_child(&self, parent: NodeId, label: Label) -> Option<NodeId> {
        self.branches.get(&Way::new(parent.0.get(), label)).copied()
    }

    /// Starts to fetch the branch to such a child.
    #[inline(always)]
    pub fn prefetch_branch(&self, parent: NodeId, label: Label) {
        self.branches.prefetch(&Way::new(parent.0.get(), label));
    }

    #[inline(always)]
    pub fn prefetch(&self, node: NodeId) {
        prefetch_value(&self[node]);
    }

    pub fn is_empty(&self) -> bool {
        self[ROOT].children == 0
    }

    pub fn add(&mut self, path: &[Label], target: Target) -> Edit {
        let mut grown = Vec::with_capacity(path.len());
        let end = path.iter().fold(ROOT, |parent, &label| {
            self.child(parent, label).unwrap_or_else(|| {
                let child = self.pruned.pop().unwrap_or_else(|| {
                    make_room(&mut self.nodes);
                    self.nodes.push(Node::default());
                    NodeId::at(self.nodes.len() - 1)
                });
                self[parent].children += 1;
                if self[parent].first.1.is_none() {
                    self[parent].first = (label, Some(child));
                } else {
                    self.branches.insert(Way::new(parent.0.get(), label), child);
                }
                grown.push(Branch { parent, label, child });
                child
            })
        });
        self[end].targets.add(target);
        Edit { end, branches: grown }
    }

    /// Undoes one [`Trie::add`].
    pub fn remove(&mut self, path: &[Label], target: Target) -> Edit {
        let mut way = Vec::with_capacity(path.len());
        let end = path.iter().fold(ROOT, |parent, &label| {
            let child = self.child(parent, label).expect("only what was added is removed");
            way.push(Branch { parent, label, child });
            child
        });
        self[end].targets.remove(target);
        let mut pruned = Vec::with_capacity(path.len());
        while let Some(branch) =
            way.pop_if(|last| self[last.child].children == 0 && self[last.child].targets.is_empty())
        {
            self[branch.child] = Node::default();
            make_room(&mut self.pruned);
            self.pruned.push(branch.child);
            if self[branch.parent].first.1.take_if(|first| *first == branch.child).is_none() {
                self.branches.remove(&Way::new(branch.parent.0.get(), branch.label));
            }
            self[branch.parent].children -= 1;
            pruned.push(branch);
        }
        Edit { end, branches: pruned }
    }

    /// The nodes besides the root, and the branches.
    #[cfg(test)]
    pub fn items(&self) -> usize {
        self.nodes.len() - self.pruned.len() - 1 + self.branches.len()
    }
}

impl<Extra> Index<NodeId> for Trie<Extra> {
    type Output = Node<Extra>;

    #[inline]
    fn index(&self, node: NodeId) -> &Node<Extra> {
        &self.nodes[node.index()]
    }
}

impl<Extra> IndexMut<NodeId> for Trie<Extra> {
    fn index_mut(&mut self, node: NodeId) -> &mut Node<Extra> {
        &mut self.nodes[node.index()]
    }
}
