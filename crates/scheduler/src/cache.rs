//! The prefix cache: the states of sequences that no longer run, by their tokens.

use std::collections::{BTreeMap, HashMap};

use crate::trie::{NodeId, Trie};
use crate::{Partition, Store};

/// Where states resume anywhere, an eviction takes a quarter of an entry, and at least this many tokens.
const LEAST_TRIM: usize = 64;

/// The start of a sequence. Only those of one partition are ever compared.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Prefix<'a> {
    pub(crate) partition: Partition,
    pub(crate) tokens: &'a [u32],
}

impl Prefix<'_> {
    fn first(self, length: usize) -> Self {
        Self { tokens: &self.tokens[..length], ..self }
    }
}

/// Where an entry is.
type Place = (Partition, NodeId);

/// A state that can resume at the end of its key.
#[derive(Clone, Copy, Debug)]
struct Entry<State> {
    state: State,
    /// When it was last used; unique.
    stamp: u64,
}

/// An entry that can supply `position` tokens. Valid until the cache changes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hit {
    place: Place,
    pub(crate) position: usize,
}

pub(crate) struct PrefixCache<S: Store> {
    /// None is empty.
    tries: HashMap<Partition, Trie<Entry<S::State>>>,
    by_stamp: BTreeMap<u64, Place>,
    clock: u64,
    capacity: usize,
}

impl<S: Store> PrefixCache<S> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { tries: HashMap::new(), by_stamp: BTreeMap::new(), clock: 0, capacity }
    }

    /// The entry that supplies the most of `prefix`.
    pub(crate) fn find(&self, store: &S, prefix: Prefix<'_>) -> Option<Hit> {
        let mut best: Option<Hit> = None;
        for (node, shared, entry) in self.tries.get(&prefix.partition)?.closest(prefix.tokens) {
            let reached = best.map_or(0, |hit| hit.position);
            if shared <= reached {
                break;
            }
            let position = store.resumable(entry.state, shared);
            if position > reached {
                best = Some(Hit { place: (prefix.partition, node), position });
            }
        }
        best
    }

    /// How much of `prefix` some entry has, whether or not it can resume there.
    pub(crate) fn longest_shared(&self, prefix: Prefix<'_>) -> usize {
        let closest = self.tries.get(&prefix.partition).and_then(|trie| trie.closest(prefix.tokens).next());
        closest.map_or(0, |(_, shared, _)| shared)
    }

    /// Forks a running state, evicting as needed.
    pub(crate) fn fork(&mut self, store: &mut S, source: S::State, position: usize) -> Option<S::State> {
        loop {
            let fork = store.fork(source, position);
            if fork.is_some() || !self.evict(store) {
                return fork;
            }
        }
    }

    /// A state that holds what `hit` supplies: a fork if there is room, or else the entry's own.
    pub(crate) fn claim(&mut self, store: &mut S, hit: Hit) -> S::State {
        let (partition, node) = hit.place;
        let tokens = self.tries[&partition].key(node);
        let state = self.remove(hit.place).state;
        loop {
            if let Some(fork) = store.fork(state, hit.position) {
                let stamp = self.tick();
                self.file(store, Prefix { partition, tokens: &tokens }, Entry { state, stamp });
                return fork;
            }
            // Taking the entry loses its tail or its resume point, so older entries go first, unless it has neither.
            if (hit.position == tokens.len() && store.resumes_anywhere()) || !self.evict(store) {
                store.truncate(state, hit.position);
                return state;
            }
        }
    }

    /// Takes `state`, which holds `prefix`, as the newest entry.
    pub(crate) fn insert(&mut self, store: &mut S, prefix: Prefix<'_>, state: S::State) {
        let stamp = self.tick();
        let kept = if self.capacity == 0 { prefix.first(0) } else { prefix };
        self.keep(store, kept, Entry { state, stamp });
        if self.by_stamp.len() > self.capacity {
            self.release_oldest(store);
        }
    }

    /// Gives up the tail of the oldest entry, so that its head can still be reused. Returns false if there is none.
    pub(crate) fn evict(&mut self, store: &mut S) -> bool {
        // A resume point is worth something only where it is, so it goes whole.
        if !store.resumes_anywhere() {
            return self.release_oldest(store);
        }
        let Some((partition, node)) = self.oldest() else { return false };
        let key = self.tries[&partition].key(node);
        let entry = self.remove((partition, node));
        let tokens = &key[..key.len().saturating_sub(LEAST_TRIM.max(key.len() / 4))];
        self.keep(store, Prefix { partition, tokens }, entry);
        true
    }

    pub(crate) fn clear(&mut self, store: &mut S) {
        while self.release_oldest(store) {}
    }

    /// Cuts `entry` down to `prefix`, or as near as it can resume, and files what is left.
    fn keep(&mut self, store: &mut S, prefix: Prefix<'_>, entry: Entry<S::State>) {
        let length = store.resumable(entry.state, prefix.tokens.len());
        if length == 0 {
            return store.release(entry.state);
        }
        store.truncate(entry.state, length);
        if self.file(store, prefix.first(length), entry) {
            store.shelve(entry.state);
        }
    }

    /// Adds `entry` in place of the entries that it covers. If another covers it, releases it and returns false.
    fn file(&mut self, store: &mut S, prefix: Prefix<'_>, entry: Entry<S::State>) -> bool {
        let Prefix { partition, tokens } = prefix;
        let prefixes: Vec<_> = self.tries.get(&partition).into_iter().flat_map(|trie| trie.prefixes(tokens)).collect();
        // Resume points do not cover each other: a state may stop resuming before its end at any time.
        let cover = if store.resumes_anywhere() {
            self.find(store, prefix).filter(|hit| hit.position == tokens.len()).map(|hit| hit.place)
        } else {
            prefixes.iter().find(|(_, length)| *length == tokens.len()).map(|&(node, _)| (partition, node))
        };
        if let Some(cover) = cover {
            store.release(entry.state);
            let cover_entry = self.trie(partition).value_mut(cover.1);
            let stamp = cover_entry.stamp.max(entry.stamp);
            let before = std::mem::replace(&mut cover_entry.stamp, stamp);
            self.by_stamp.remove(&before);
            self.by_stamp.insert(stamp, cover);
            return false;
        }
        if store.resumes_anywhere() {
            prefixes.into_iter().for_each(|(node, _)| store.release(self.remove((partition, node)).state));
        }
        let node = self.trie(partition).insert(tokens, entry);
        self.by_stamp.insert(entry.stamp, (partition, node));
        true
    }

    fn release_oldest(&mut self, store: &mut S) -> bool {
        self.oldest().map(|place| store.release(self.remove(place).state)).is_some()
    }

    fn oldest(&self) -> Option<Place> {
        self.by_stamp.values().next().copied()
    }

    fn trie(&mut self, partition: Partition) -> &mut Trie<Entry<S::State>> {
        self.tries.entry(partition).or_insert_with(Trie::new)
    }

    fn remove(&mut self, (partition, node): Place) -> Entry<S::State> {
        let entry = self.trie(partition).remove(node);
        if self.tries[&partition].is_empty() {
            self.tries.remove(&partition);
        }
        self.by_stamp.remove(&entry.stamp);
        entry
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }
}
