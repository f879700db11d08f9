//! The record of one range, and the vector that holds all of a heap's.

use std::ops::{Deref, DerefMut, Index, IndexMut};

use crate::units::{Address, SizeClass, Span};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct NodeId(u32);

impl NodeId {
    /// Ends every list. It names a real, unused node above all addresses, which saves branches.
    pub(super) const NIL: NodeId = NodeId(0);
}

/// When a range was last freed, on a clock that the owner keeps. A merged hole has the later stamp.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// An empty node at each end of a run, or one not in use.
    #[default]
    Edge,
    /// A hole: in a bin, and never beside another hole.
    Free,
    /// A block: in the index.
    Live,
    /// None of these, until its owner says.
    Aside,
}

/// What the owner remembers about a block.
#[derive(Clone, Copy, Debug, Default)]
pub struct Label {
    pub requested: u64,
    pub tag: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Node {
    pub start: Address,
    pub len: u64,
    pub stamp: Stamp,
    pub label: Label,
    /// Neighbours by address.
    pub(super) before: NodeId,
    pub(super) after: NodeId,
    /// Neighbours in a bin. `next` also chains the index and the unused nodes.
    pub(super) previous: NodeId,
    pub(super) next: NodeId,
    /// A hole's bin, or a block's bucket in the index.
    pub(super) list: u32,
    pub state: State,
    pub class: SizeClass,
    /// The owner keeps more about this block elsewhere.
    pub marked: bool,
}

const _: () = assert!(size_of::<Node>() == 64, "host memory for each block is a promise");

impl Node {
    #[inline]
    pub fn span(&self) -> Span {
        Span { start: self.start, len: self.len }
    }
}

/// More than any one placement or cut adds.
pub(super) const NODES_FOR_A_CHANGE: usize = 16;

/// It is used as a slice, whose bounds the compiler keeps in registers.
pub(super) struct Nodes {
    nodes: Vec<Node>,
    unused: Unused,
}

/// The first of the nodes that are not in use.
pub(super) struct Unused(NodeId);

impl Unused {
    #[inline(always)]
    pub fn push(&mut self, nodes: &mut [Node], id: NodeId) {
        let node = &mut nodes[id];
        (node.state, node.next) = (State::Edge, std::mem::replace(&mut self.0, id));
    }
}

impl Nodes {
    pub fn new() -> Nodes {
        let nil = Node { start: Address(u64::MAX), ..Node::default() };
        Nodes { nodes: vec![nil], unused: Unused(NodeId::NIL) }
    }

    #[inline(always)]
    pub fn split(&mut self) -> (&mut [Node], &mut Unused) {
        (&mut self.nodes, &mut self.unused)
    }

    pub fn insert(&mut self, node: Node) -> NodeId {
        let id = self.take_unused();
        self[id] = node;
        id
    }

    /// A node whose fields are stale.
    #[inline(always)]
    pub fn take_unused(&mut self) -> NodeId {
        if self.unused.0 == NodeId::NIL {
            self.grow();
        }
        let id = self.unused.0;
        self.unused.0 = self[id].next;
        id
    }

    /// Whether `count` more nodes can be had. If not, the host is out of memory.
    #[cold]
    pub fn reserve(&mut self, count: usize) -> bool {
        self.nodes.try_reserve(count).is_ok()
    }

    #[inline(always)]
    pub fn has_room(&mut self) -> bool {
        self.unused.0 != NodeId::NIL || self.reserve(NODES_FOR_A_CHANGE)
    }

    #[cold]
    fn grow(&mut self) {
        self.unused.0 = NodeId(u32::try_from(self.len()).expect("under 2^32 ranges a heap"));
        self.nodes.push(Node::default());
    }

    pub fn remove(&mut self, id: NodeId) {
        self.unused.push(&mut self.nodes, id);
    }

    pub fn get(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(id.0 as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        (0..).map(NodeId).zip(&self.nodes)
    }
}

/// The list that starts at `first` and follows `next`.
pub(super) fn chain(nodes: &[Node], first: NodeId) -> impl Iterator<Item = NodeId> {
    let present = |id: NodeId| (id != NodeId::NIL).then_some(id);
    std::iter::successors(present(first), move |&id| present(nodes[id].next))
}

impl Deref for Nodes {
    type Target = [Node];
    #[inline(always)]
    fn deref(&self) -> &[Node] {
        &self.nodes
    }
}

impl DerefMut for Nodes {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Node] {
        &mut self.nodes
    }
}

impl Index<NodeId> for [Node] {
    type Output = Node;
    #[inline(always)]
    fn index(&self, id: NodeId) -> &Node {
        &self[id.0 as usize]
    }
}

impl IndexMut<NodeId> for [Node] {
    #[inline(always)]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self[id.0 as usize]
    }
}
