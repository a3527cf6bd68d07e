//! Results as Markdown tables, for the terminal and the docs.

use super::features::BOUND;
use super::results::{Row, Spread, Table, Target};

/// A table under its title, and where its figures come from.
pub fn table(table: &Table) -> String {
    let sources = distinct(table.rows.iter().map(|row| row.source.as_str()));
    let columns = if table.rows.iter().any(|row| row.column.is_some()) { grid(table) } else { list(table, &sources) };
    let width = |cells: &[String]| cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
    let line = |cell: &dyn Fn(&[String]) -> String| {
        columns.iter().map(|cells| format!("| {:1$} ", cell(cells), width(cells))).collect::<String>() + "|\n"
    };
    let mut text = format!("### {}\n\n", table.title);
    text += &line(&|cells| cells[0].clone());
    text += &line(&|cells| "-".repeat(width(cells)));
    text.extend((1..columns[0].len()).map(|index| line(&|cells| cells[index].clone())));
    text += "\n";
    match sources[..] {
        [source] => text + source + "\n",
        _ => text + &sources.iter().zip(1..).map(|(source, run)| format!("{run}. {source}\n")).collect::<String>(),
    }
}

/// A line for each row. Empty columns are left out.
fn list(table: &Table, sources: &[&str]) -> Vec<Vec<String>> {
    let run = |row: &Row| sources.iter().position(|source| *source == row.source).filter(|_| sources.len() > 1);
    let column = |heading: &str, cell: &dyn Fn(&Row) -> Option<String>| -> Vec<String> {
        [heading.to_owned()].into_iter().chain(table.rows.iter().map(|row| cell(row).unwrap_or_default())).collect()
    };
    let mut columns = vec![
        column("Workload", &|row| Some(format!("{} ({})", row.label, row.unit))),
        column("Russet", &|row| row.spread(|sample| Some(sample.russet)).map(spread)),
        column(table.baseline.as_deref().unwrap_or_default(), &|row| row.spread(|sample| sample.baseline).map(spread)),
        column("Ratio", &|row| row.spread(|sample| sample.ratio).map(spread)),
        column("Share of limit", &share),
        column("Target", &verdict),
        column("Run", &|row| run(row).map(|index| (index + 1).to_string())),
    ];
    columns.retain(|cells| cells[1..].iter().any(|cell| !cell.is_empty()));
    columns
}

/// A line for each label, with a median in each cell.
fn grid(table: &Table) -> Vec<Vec<String>> {
    let labels = distinct(table.rows.iter().map(|row| row.label.as_str()));
    let column = |heading: &str| {
        let row = |label| table.rows.iter().find(|row| row.label == label && row.column.as_deref() == Some(heading));
        let cells = labels.iter().map(|&label| row(label).and_then(cell).unwrap_or_default());
        [heading.to_owned()].into_iter().chain(cells).collect()
    };
    let headings = distinct(table.rows.iter().filter_map(|row| row.column.as_deref()));
    let first = ["Request"].iter().chain(&labels).map(|&label| label.to_owned()).collect();
    [first].into_iter().chain(headings.into_iter().map(column)).collect()
}

/// A ratio, bold if it misses its target, and what its arithmetic requires if that is more than 1. Or else a figure.
pub fn cell(row: &Row) -> Option<String> {
    let Some((Target::Cost(most), ratio)) = row.target.zip(row.spread(|sample| sample.ratio)) else {
        let share = share(row).map(|share| format!(", {share}")).unwrap_or_default();
        return Some(format!("{} {}{share}", number(row.spread(|sample| Some(sample.russet))?.median), row.unit));
    };
    let mark = if row.meets_target()? { "" } else { "**" };
    let required = if most > BOUND { format!(" ({})", number(most / BOUND)) } else { String::new() };
    Some(format!("{mark}{}{mark}{required}", number(ratio.median)))
}

fn distinct<'a>(texts: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = std::collections::HashSet::new();
    texts.filter(|text| seen.insert(*text)).collect()
}

fn share(row: &Row) -> Option<String> {
    row.spread(|sample| sample.share).map(|share| format!("{:.0}%", share.median))
}

fn verdict(row: &Row) -> Option<String> {
    let goal = match row.target? {
        Target::Speedup(least) => format!("≥ {least}×"),
        Target::Cost(most) => format!("≤ {}×", number(most)),
        Target::Share(least) => format!("≥ {least}%"),
        Target::AtMost(most) => format!("≤ {}", number(most)),
    };
    Some(format!("{goal}: {}", if row.meets_target()? { "met" } else { "**missed**" }))
}

/// The median, and the range if the rounds differed.
pub fn spread(Spread { median, low, high }: Spread) -> String {
    let [median, low, high] = [median, low, high].map(number);
    if low == high { median } else { format!("{median} ({low}–{high})") }
}

/// About three significant digits.
pub fn number(value: f64) -> String {
    match value {
        0.0 => "0".into(),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => format!("{value:.0}"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::results::Sample;
    use super::*;

    #[test]
    fn shows_medians_ranges_losses_and_sources() {
        let mut results = Table { title: "Title".into(), baseline: Some("Peer".into()), rows: Vec::new() };
        for (russet, baseline) in [(150.0, 50.0), (95.0, 50.0), (110.0, 60.0)] {
            let sample = Sample { russet, baseline: Some(baseline), ratio: Some(russet / baseline), share: None };
            results.add(Row { source: "One.".into(), ..Row::new("a", "t/s", Some(Target::Speedup(2.0)), sample) });
        }
        let sample = Sample { russet: 0.5, ..Sample::default() };
        results.add(Row { source: "Two.".into(), ..Row::new("b", "s", Some(Target::AtMost(1.0)), sample) });
        let expected = "### Title

| Workload | Russet         | Peer             | Ratio            | Target           | Run |
| -------- | -------------- | ---------------- | ---------------- | ---------------- | --- |
| a (t/s)  | 110 (95.0–150) | 50.0 (50.0–60.0) | 1.90 (1.83–3.00) | ≥ 2×: **missed** | 1   |
| b (s)    | 0.50           |                  |                  | ≤ 1.00: met      | 2   |

1. One.
2. Two.
";
        assert_eq!(table(&results), expected);
    }

    #[test]
    fn rows_with_columns_make_a_grid() {
        let cell = |label, column: &str, required: Option<f64>, ratio| {
            let sample = Sample { russet: 500.0, baseline: None, ratio, share: Some(40.0) };
            let target = required.map(|required| Target::Cost(required * BOUND));
            Row { column: Some(column.into()), source: "One.".into(), ..Row::new(label, "t/s", target, sample) }
        };
        let rows = vec![
            cell("a", "x", None, None),
            cell("b", "x", Some(1.0), Some(1.2)),
            cell("b", "y", Some(1.25), Some(1.3)),
        ];
        let expected = "### Title

| Request | x            | y           |
| ------- | ------------ | ----------- |
| a       | 500 t/s, 40% |             |
| b       | **1.20**     | 1.30 (1.25) |

One.
";
        assert_eq!(table(&Table { title: "Title".into(), baseline: None, rows }), expected);
    }
}
