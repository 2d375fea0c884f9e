//! The trie that holds topic patterns and header conditions.
//!
//! A binding is a path of labels. Its first label is its exchange's id, so one trie serves all
//! exchanges of a type, and one that has no bindings takes no room.

use super::byte_map::shrink_if_sparse;
use super::targets::TargetSet;
use crate::topology::Target;
use foldhash::HashMap;
use slab::Slab;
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

/// Where all paths start. It is never pruned.
pub const ROOT: NodeId = NodeId::at(0);

#[derive(Default)]
pub struct Node<Extra> {
    /// Those of the bindings that end here.
    pub targets: TargetSet,
    pub children: u32,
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
    nodes: Slab<Node<Extra>>,
    branches: HashMap<(NodeId, Label), NodeId>,
}

impl<Extra: Default> Default for Trie<Extra> {
    fn default() -> Trie<Extra> {
        let mut nodes = Slab::with_capacity(1);
        nodes.insert(Node::default());
        Trie { nodes, branches: HashMap::default() }
    }
}

impl<Extra: Default> Trie<Extra> {
    #[inline]
    pub fn child(&self, parent: NodeId, label: Label) -> Option<NodeId> {
        self.branches.get(&(parent, label)).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.branches.is_empty()
    }

    pub fn add(&mut self, path: &[Label], target: Target) -> Edit {
        let mut grown = Vec::new();
        let end = path.iter().fold(ROOT, |parent, &label| {
            *self.branches.entry((parent, label)).or_insert_with(|| {
                let child = NodeId::at(self.nodes.insert(Node::default()));
                self.nodes[parent.index()].children += 1;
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
        let mut pruned = Vec::new();
        while let Some(branch) =
            way.pop_if(|last| self[last.child].children == 0 && self[last.child].targets.is_empty())
        {
            self.nodes.remove(branch.child.index());
            self.branches.remove(&(branch.parent, branch.label));
            self[branch.parent].children -= 1;
            pruned.push(branch);
        }
        shrink_if_sparse(&mut self.branches);
        if self.is_empty() {
            *self = Trie::default();
        }
        Edit { end, branches: pruned }
    }

    /// The room for nodes besides the root, and for branches.
    #[cfg(test)]
    pub fn capacity(&self) -> usize {
        self.nodes.capacity() - 1 + self.branches.capacity()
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
