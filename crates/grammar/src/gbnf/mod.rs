//! GBNF, the EBNF of llama.cpp, vLLM and SGLang, to Lark.
//!
//! The two have the same operators, so a rule is translated piece by piece. One that involves no recursion becomes a
//! terminal, which is matched as one regular expression and is far cheaper to mask.

mod reader;

use std::collections::{BTreeSet, HashMap};

pub(crate) use self::reader::is_gbnf;
use self::reader::{Class, Piece, Rule};
use crate::constraint::literal;

/// `source` must have passed [`is_gbnf`].
pub(crate) fn to_lark(source: &str) -> Result<String, String> {
    let mut rules = reader::rules(source)?;
    unroll_runs(&mut rules);
    let mut indices = HashMap::new();
    if let Some((_, rule)) = rules.iter().enumerate().find(|(index, rule)| indices.insert(rule.name, *index).is_some())
    {
        return Err(format!("the rule `{}` is defined twice", rule.name));
    }
    let index = |name: &str| indices.get(name).copied().ok_or_else(|| format!("the rule `{name}` is not defined"));
    let regular = find_regular(&rules, index)?;
    let name = |index: usize| format!("{}{index}", if regular[index] { 'T' } else { 'r' });
    let mut lark = format!("start: {}", name(index("root")?));
    for (number, rule) in rules.iter().enumerate() {
        lark += &format!("\n{}:", name(number));
        for piece in &rule.pieces {
            lark.push(' ');
            match piece {
                Piece::Operator(text) | Piece::Token(text) => lark += text,
                Piece::Text(text) => lark += &literal(text),
                Piece::Class(class) => lark += &pattern(class),
                Piece::Reference(other) => lark += &name(index(other)?),
            }
        }
    }
    Ok(lark + "\n")
}

fn pattern(Class { negated, ranges }: &Class) -> String {
    if *negated && ranges.is_empty() {
        return "/(?s:.)/".into();
    }
    let ranges =
        ranges.iter().map(|it| format!("\\x{{{:x}}}-\\x{{{:x}}}", u32::from(*it.start()), u32::from(*it.end())));
    format!("/[{}{}]/", if *negated { "^" } else { "" }, ranges.collect::<String>())
}

/// Makes `ws ::= ([ \t\n] ws)?` a repetition. Many grammars spell white space so, and then no rule that ends in it, such
/// as that of a string, could be a terminal. A terminal takes all it can, so no fixed text may start with such a character.
fn unroll_runs(rules: &mut [Rule<'_>]) {
    use Piece::{Operator, Reference};
    let initial = |piece: &Piece<'_>| if let Piece::Text(text) = piece { text.chars().next() } else { None };
    let initials: BTreeSet<_> = rules.iter().flat_map(|rule| &rule.pieces).filter_map(initial).collect();
    for Rule { name, pieces } in rules {
        if let [Operator("("), Piece::Class(class), Reference(own), Operator(")"), Operator("?")]
        | [Operator("|"), Piece::Class(class), Reference(own)]
        | [Piece::Class(class), Reference(own), Operator("|")] = &pieces[..]
            && own == name
            && !class.negated
            && class.ranges.iter().all(|range| initials.range(range.start()..).next().is_none_or(|it| it > range.end()))
        {
            *pieces = vec![Piece::Class(class.clone()), Operator("*")];
        }
    }
}

/// For each rule, whether it leads to neither recursion nor a special token.
fn find_regular(rules: &[Rule<'_>], index: impl Fn(&str) -> Result<usize, String>) -> Result<Vec<bool>, String> {
    let (mut obstacles, mut users) = (vec![0; rules.len()], vec![Vec::new(); rules.len()]);
    for (user, rule) in rules.iter().enumerate() {
        for piece in &rule.pieces {
            obstacles[user] += usize::from(matches!(piece, Piece::Reference(_) | Piece::Token(_)));
            if let Piece::Reference(name) = piece {
                users[index(name)?].push(user);
            }
        }
    }
    let mut found: Vec<_> = (0..rules.len()).filter(|&rule| obstacles[rule] == 0).collect();
    while let Some(rule) = found.pop() {
        for &user in &users[rule] {
            obstacles[user] -= 1;
            found.extend((obstacles[user] == 0).then_some(user));
        }
    }
    Ok(obstacles.into_iter().map(|count| count == 0).collect())
}
