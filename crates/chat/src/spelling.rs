//! Keeps a client's spelling of a special token from becoming that token.
//!
//! A [`BREAK`] is put inside each such spelling before the template runs. The tokenizer looks for special tokens, which
//! a broken spelling does not match, and only then deletes the breaks. So the text around a spelling is tokenized with
//! it, as one piece of ordinary text.

use std::borrow::Cow;

use aho_corasick::AhoCorasick;

/// Two Unicode noncharacters.
pub(crate) const BREAK: &str = "\u{fdd0}\u{fdd1}";

/// [`BREAK`] with a break inside, which leaves [`BREAK`] when breaks are deleted.
const LITERAL_BREAK: &str = "\u{fdd0}\u{fdd0}\u{fdd1}\u{fdd1}";

/// Text in which the tokenizer finds nothing to delete.
pub(crate) fn escape_breaks(text: &str) -> Cow<'_, str> {
    if text.contains(BREAK) { text.replace(BREAK, LITERAL_BREAK).into() } else { text.into() }
}

/// The spellings of a tokenizer's special tokens.
pub(crate) struct Spellings {
    sorted: Vec<String>,
    finder: AhoCorasick,
    /// For each byte, whether a spelling starts with it.
    initials: [bool; 256],
}

impl Spellings {
    pub(crate) fn new(special_tokens: impl Iterator<Item = String>) -> Result<Self, aho_corasick::BuildError> {
        // One character has no inside to break.
        let mut sorted: Vec<_> = special_tokens.filter(|text| text.chars().nth(1).is_some()).collect();
        sorted.push(BREAK.into());
        sorted.sort_unstable();
        let mut initials = [false; 256];
        sorted.iter().for_each(|spelling| initials[usize::from(spelling.as_bytes()[0])] = true);
        Ok(Self { finder: AhoCorasick::new(&sorted)?, sorted, initials })
    }

    /// `text` with a break after the first character of each spelling.
    pub(crate) fn protect(&self, text: &str) -> String {
        let whole = self.finder.find_overlapping_iter(text).map(|found| found.start());
        let mut starts: Vec<_> = whole.chain(self.unfinished(text.trim_end())).collect();
        starts.sort_unstable();
        starts.dedup();
        let mut protected = String::with_capacity(text.len() + starts.len() * BREAK.len());
        let mut copied = 0;
        for start in starts {
            let cut = text.ceil_char_boundary(start + 1);
            protected.extend([&text[copied..cut], BREAK]);
            copied = cut;
        }
        protected + &text[copied..]
    }

    /// Where spellings start that the next part or message could finish.
    fn unfinished(&self, text: &str) -> impl Iterator<Item = usize> {
        let starts = text.len().saturating_sub(self.finder.max_pattern_len())..text.len();
        starts.filter(|&start| self.initials[usize::from(text.as_bytes()[start])]).filter(move |&start| {
            text.get(start..).is_some_and(|tail| {
                let next = self.sorted.partition_point(|spelling| spelling.as_str() < tail);
                self.sorted.get(next).is_some_and(|spelling| spelling.starts_with(tail))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SPECIAL: [&str; 3] = ["<a>", "<a>>", "é<"];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn joined_parts_keep_their_text_and_spell_nothing(
            parts in prop::collection::vec("[<a>é \u{fdd0}\u{fdd1}]{0,5}", 1..4),
        ) {
            let spellings = Spellings::new(SPECIAL.into_iter().map(String::from)).unwrap();
            let protected: Vec<_> = parts.iter().map(|part| spellings.protect(part)).collect();
            prop_assert_eq!(protected.concat().replace(BREAK, ""), parts.concat());
            let trimmed: String = protected.iter().map(|part| part.trim()).collect();
            prop_assert!(!SPECIAL.iter().any(|special| trimmed.contains(special)), "{trimmed:?}");
        }
    }
}
