//! A radix tree from token sequences to values.

use std::collections::BTreeMap;

/// A node that holds a value keeps its id until the value is removed.
pub(crate) type NodeId = usize;

const ROOT: NodeId = 0;

/// Every node but the root holds a value or has at least two children.
#[derive(Debug)]
struct Node<V> {
    parent: NodeId,
    /// The tokens from the parent to here; empty only at the root.
    edge: Vec<u32>,
    /// The number of tokens from the root to here.
    depth: usize,
    /// By the first token of their edges.
    children: BTreeMap<u32, NodeId>,
    value: Option<V>,
}

impl<V> Node<V> {
    fn new(parent: NodeId, edge: Vec<u32>, depth: usize) -> Self {
        Self { parent, edge, depth, children: BTreeMap::new(), value: None }
    }
}

#[derive(Debug)]
pub(crate) struct Trie<V> {
    nodes: Vec<Node<V>>,
    free: Vec<NodeId>,
}

impl<V: Copy> Trie<V> {
    pub(crate) fn new() -> Self {
        Self { nodes: vec![Node::new(ROOT, Vec::new(), 0)], free: Vec::new() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.nodes[ROOT].children.is_empty()
    }

    /// Stores `value` under `key`, which is not empty and not yet present.
    pub(crate) fn insert(&mut self, key: &[u32], value: V) -> NodeId {
        let (mut node, shared) = self.descend(key);
        if shared < self.nodes[node].depth {
            node = self.split(node, shared);
        }
        if shared < key.len() {
            node = self.attach(Node::new(node, key[shared..].to_vec(), key.len()));
        }
        self.nodes[node].value = Some(value);
        node
    }

    /// The key of `node`.
    pub(crate) fn key(&self, node: NodeId) -> Vec<u32> {
        let mut key = vec![0; self.nodes[node].depth];
        for Node { edge, depth, .. } in self.upwards(node).map(|node| &self.nodes[node]) {
            key[depth - edge.len()..*depth].copy_from_slice(edge);
        }
        key
    }

    pub(crate) fn value_mut(&mut self, node: NodeId) -> &mut V {
        self.nodes[node].value.as_mut().expect("the node holds a value")
    }

    /// Removes the value that `node` holds.
    pub(crate) fn remove(&mut self, mut node: NodeId) -> V {
        let value = self.nodes[node].value.take().expect("the node holds a value");
        while node != ROOT && self.nodes[node].value.is_none() && self.nodes[node].children.len() < 2 {
            let vacant = Node::new(ROOT, Vec::new(), 0);
            let Node { parent, mut edge, children, .. } = std::mem::replace(&mut self.nodes[node], vacant);
            self.free.push(node);
            if let Some(child) = children.into_values().next() {
                self.nodes[parent].children.insert(edge[0], child);
                edge.extend_from_slice(&self.nodes[child].edge);
                (self.nodes[child].parent, self.nodes[child].edge) = (parent, edge);
            } else {
                self.nodes[parent].children.remove(&edge[0]);
            }
            node = parent;
        }
        value
    }

    /// The values whose keys share a prefix with `key`, with its length, longest first.
    pub(crate) fn closest(&self, key: &[u32]) -> impl Iterator<Item = (NodeId, usize, V)> {
        // What is left to visit at `shared` tokens lies under `top`.
        let (mut top, mut shared) = self.descend(key);
        let mut stack = vec![top];
        std::iter::from_fn(move || {
            while shared > 0 {
                let (node, visited) = match stack.pop() {
                    Some(node) => (node, None),
                    None => {
                        let visited = top;
                        top = self.nodes[top].parent;
                        shared = self.nodes[top].depth;
                        (top, Some(visited))
                    }
                };
                stack.extend(self.nodes[node].children.values().filter(|&&child| Some(child) != visited));
                if let Some(value) = self.nodes[node].value {
                    return Some((node, shared, value));
                }
            }
            None
        })
    }

    /// The nodes whose keys are prefixes of `key` and that hold values, with the lengths of their keys.
    pub(crate) fn prefixes(&self, key: &[u32]) -> impl Iterator<Item = (NodeId, usize)> {
        let (deepest, shared) = self.descend(key);
        let holders = self.upwards(deepest).filter(|&node| self.nodes[node].value.is_some());
        holders.map(|node| (node, self.nodes[node].depth)).filter(move |&(_, depth)| depth <= shared)
    }

    /// The length of the longest prefix of `key` in the tree, and the node whose edge it ends in.
    fn descend(&self, key: &[u32]) -> (NodeId, usize) {
        let (mut node, mut shared) = (ROOT, 0);
        while shared == self.nodes[node].depth
            && let Some(&child) = key.get(shared).and_then(|token| self.nodes[node].children.get(token))
        {
            shared += common_prefix(&self.nodes[child].edge, &key[shared..]);
            node = child;
        }
        (node, shared)
    }

    fn upwards(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(node), |&node| (node != ROOT).then(|| self.nodes[node].parent))
    }

    /// Puts a new node at `depth`, inside the edge of `node`.
    fn split(&mut self, node: NodeId, depth: usize) -> NodeId {
        let Node { parent, edge, depth: end, .. } = &mut self.nodes[node];
        let head = edge.drain(..edge.len() - (*end - depth)).collect();
        let mut middle = Node::new(*parent, head, depth);
        middle.children.insert(edge[0], node);
        let middle = self.attach(middle);
        self.nodes[node].parent = middle;
        middle
    }

    fn attach(&mut self, node: Node<V>) -> NodeId {
        let id = self.free.pop().unwrap_or(self.nodes.len());
        self.nodes[node.parent].children.insert(node.edge[0], id);
        match self.nodes.get_mut(id) {
            Some(vacant) => *vacant = node,
            None => self.nodes.push(node),
        }
        id
    }
}

/// The number of tokens with which both start.
pub(crate) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    const CHUNK: usize = 16;
    let chunks = a.as_chunks::<CHUNK>().0.iter().zip(b.as_chunks::<CHUNK>().0);
    let whole = CHUNK * chunks.take_while(|(a, b)| a == b).count();
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_list_and_stays_compact() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut trie, mut list) = (Trie::new(), Vec::<(Vec<u32>, NodeId, usize)>::new());
        for value in 0..5000 {
            let run = *random.choice(&[1, 1, 9]).unwrap();
            let key: Vec<u32> = (0..random.usize(1..7)).flat_map(|_| vec![random.u32(..3); run]).collect();

            let shared = |other: &[u32]| (0..=key.len()).rfind(|&n| other.starts_with(&key[..n])).unwrap();
            let mut expected: Vec<_> = list.iter().map(|(other, node, value)| (*node, shared(other), *value)).collect();
            expected.retain(|&(_, shared, _)| shared > 0);
            let mut found: Vec<_> = trie.closest(&key).collect();
            assert!(found.is_sorted_by(|a, b| a.1 >= b.1));
            found.sort_unstable();
            expected.sort_unstable();
            assert_eq!(found, expected);
            assert_eq!(trie.prefixes(&key).count(), list.iter().filter(|(other, ..)| key.starts_with(other)).count());

            if list.iter().all(|(other, ..)| *other != key) {
                list.push((key.clone(), trie.insert(&key, value), value));
            }
            while list.len() > random.usize(..200) {
                let (key, node, value) = list.swap_remove(random.usize(..list.len()));
                assert_eq!((trie.key(node), trie.remove(node)), (key, value));
            }
            assert!(trie.nodes.len() - trie.free.len() <= (2 * list.len()).max(1));
        }
    }
}
