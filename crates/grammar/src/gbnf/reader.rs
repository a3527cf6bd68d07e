//! GBNF text to rules, each a flat list of pieces.

use std::ops::RangeInclusive;

pub(super) enum Piece<'a> {
    /// A bracket, a bar or a repetition, which Lark spells alike.
    Operator(&'a str),
    Text(String),
    Class(Class),
    Reference(&'a str),
    /// A special token, which no terminal can hold.
    Token(&'a str),
}

/// A set of characters.
#[derive(Clone)]
pub(super) struct Class {
    pub(super) negated: bool,
    pub(super) ranges: Vec<RangeInclusive<char>>,
}

pub(super) struct Rule<'a> {
    pub(super) name: &'a str,
    pub(super) pieces: Vec<Piece<'a>>,
}

pub(crate) fn is_gbnf(source: &str) -> bool {
    let mut reader = Reader(source);
    reader.skip_space();
    !reader.name().is_empty() && reader.defines()
}

pub(super) fn rules(source: &str) -> Result<Vec<Rule<'_>>, String> {
    let mut reader = Reader(source);
    reader.rules().map_err(|problem| {
        format!("{problem} on line {}", 1 + source[..source.len() - reader.0.len()].matches('\n').count())
    })
}

/// The text that is still to be read.
struct Reader<'a>(&'a str);

impl<'a> Reader<'a> {
    fn rules(&mut self) -> Result<Vec<Rule<'a>>, String> {
        let (mut rules, mut depth) = (Vec::<Rule<'a>>::new(), 0_usize);
        loop {
            self.skip_space();
            let name = self.name();
            let ends_rule = if name.is_empty() { self.0.is_empty() } else { self.defines() };
            if ends_rule {
                match (depth, name) {
                    (1.., _) => return Err("a `(` is still open".into()),
                    (_, "") => return Ok(rules),
                    _ => rules.push(Rule { name, pieces: Vec::new() }),
                }
                continue;
            }
            depth += usize::from(name.is_empty() && self.0.starts_with('('));
            depth = depth.checked_sub(usize::from(name.is_empty() && self.0.starts_with(')'))).ok_or("a stray `)`")?;
            let piece = if name.is_empty() { self.piece()? } else { Piece::Reference(name) };
            rules.last_mut().ok_or("a rule is expected")?.pieces.push(piece);
        }
    }

    fn piece(&mut self) -> Result<Piece<'a>, String> {
        let whole = self.0;
        let read = |rest: &str| &whole[..whole.len() - rest.len()];
        Ok(match self.next()? {
            '(' | ')' | '|' | '*' | '+' | '?' => Piece::Operator(read(self.0)),
            '.' => Piece::Class(Class { negated: true, ranges: Vec::new() }),
            '"' => Piece::Text(self.string()?),
            '[' => Piece::Class(self.class()?),
            '{' => {
                self.take_while(|symbol| symbol.is_ascii_digit() || ", ".contains(symbol));
                self.eat("}").then(|| Piece::Operator(read(self.0))).ok_or("a `{` has no `}`")?
            }
            '<' => {
                self.take_while(|symbol| symbol != '>' && !symbol.is_whitespace());
                self.eat(">").then(|| Piece::Token(read(self.0))).ok_or("a stray `<`")?
            }
            other => return Err(format!("a stray {other:?}")),
        })
    }

    fn string(&mut self) -> Result<String, String> {
        let mut text = String::new();
        while !self.eat("\"") {
            text.push(self.character()?);
        }
        Ok(text)
    }

    fn class(&mut self) -> Result<Class, String> {
        let mut class = Class { negated: self.eat("^"), ranges: Vec::new() };
        while !self.eat("]") {
            let first = self.character()?;
            let is_range = !self.0.starts_with("-]") && self.eat("-");
            class.ranges.push(first..=if is_range { self.character()? } else { first });
        }
        Ok(class)
    }

    /// One character of a string or class, which may be escaped.
    fn character(&mut self) -> Result<char, String> {
        if !self.eat("\\") {
            return self.next();
        }
        let digits = match self.next()? {
            'x' => 2,
            'u' => 4,
            'U' => 8,
            itself if itself.is_ascii_punctuation() => return Ok(itself),
            letter => {
                let control = "0abtnvfr".find(letter).map(|index| char::from(b"\0\x07\x08\t\n\x0b\x0c\r"[index]));
                return control.ok_or_else(|| format!("an unknown escape `\\{letter}`"));
            }
        };
        let code = self.0.get(..digits).and_then(|digits| u32::from_str_radix(digits, 16).ok());
        let character = code.and_then(char::from_u32).ok_or("an escape that is no character")?;
        self.0 = &self.0[digits..];
        Ok(character)
    }

    fn name(&mut self) -> &'a str {
        self.take_while(|symbol| symbol.is_ascii_alphanumeric() || "-_".contains(symbol))
    }

    /// Reads the `::=` after a name, if there is one.
    fn defines(&mut self) -> bool {
        let mut ahead = Reader(self.0);
        ahead.skip_space();
        let defines = ahead.eat("::=");
        if defines {
            *self = ahead;
        }
        defines
    }

    fn skip_space(&mut self) {
        self.take_while(|symbol| symbol.is_whitespace() || symbol == '\u{feff}');
        while self.eat("#") {
            self.take_while(|symbol| symbol != '\n');
            self.take_while(char::is_whitespace);
        }
    }

    fn next(&mut self) -> Result<char, String> {
        let mut symbols = self.0.chars();
        let symbol = symbols.next().ok_or("a string or class is still open")?;
        self.0 = symbols.as_str();
        Ok(symbol)
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.0.strip_prefix(prefix).map(|rest| self.0 = rest).is_some()
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.0.split_at(self.0.find(|symbol| !wanted(symbol)).unwrap_or(self.0.len()));
        self.0 = rest;
        taken
    }
}
