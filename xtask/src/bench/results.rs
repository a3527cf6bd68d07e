//! Measured figures, as they are stored.

use serde::{Deserialize, Serialize};

/// Tables of figures.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Results {
    pub tables: Vec<Table>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub title: String,
    /// The heading of the column that Russet is compared with.
    pub baseline: Option<String>,
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub label: String,
    /// Rows that have one are the cells of a grid, with a line for each label.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<String>,
    pub unit: String,
    pub target: Option<Target>,
    /// One for each round.
    pub samples: Vec<Sample>,
    /// The command, machine and ceilings that the samples come from.
    pub source: String,
}

/// One round's figures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub russet: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<f64>,
    /// How many times faster Russet was, or for a [`Target::Cost`] how many times longer it took.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ratio: Option<f64>,
    /// Of the machine's limit, in percent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// The ratio is at least this.
    Speedup(f64),
    /// The ratio is at most this.
    Cost(f64),
    /// The share is at least this.
    Share(f64),
    /// Russet's figure is at most this.
    AtMost(f64),
}

/// A figure over the rounds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let (&low, &high) = values.first().zip(values.last())?;
        Some(Self { median: (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0, low, high })
    }
}

impl Row {
    pub fn new(label: &str, unit: &str, target: Option<Target>, sample: Sample) -> Self {
        Self {
            label: label.into(),
            column: None,
            unit: unit.into(),
            target,
            samples: vec![sample],
            source: String::new(),
        }
    }

    fn is_in_place_of(&self, other: &Self) -> bool {
        (&self.label, &self.column) == (&other.label, &other.column)
    }

    pub fn spread(&self, figure: impl Fn(&Sample) -> Option<f64>) -> Option<Spread> {
        Spread::of(self.samples.iter().filter_map(figure))
    }

    /// Whether the median meets the target, if there is a target and its figure was measured.
    pub fn meets_target(&self) -> Option<bool> {
        Some(match self.target? {
            Target::Speedup(least) => self.spread(|sample| sample.ratio)?.median >= least,
            Target::Cost(most) => self.spread(|sample| sample.ratio)?.median <= most,
            Target::Share(least) => self.spread(|sample| sample.share)?.median >= least,
            Target::AtMost(most) => self.spread(|sample| Some(sample.russet))?.median <= most,
        })
    }
}

impl Table {
    /// Adds the samples of `row` to the row with its label.
    pub fn add(&mut self, row: Row) {
        match self.rows.iter_mut().find(|known| known.is_in_place_of(&row)) {
            Some(known) => known.samples.extend(row.samples),
            None => self.rows.push(row),
        }
    }
}

impl Results {
    /// Replaces the rows that `newer` has, each in its place, and keeps all others.
    pub fn update(&mut self, newer: Table) {
        let Some(table) = self.tables.iter_mut().find(|table| table.title == newer.title) else {
            return self.tables.push(newer);
        };
        for row in newer.rows {
            match table.rows.iter_mut().find(|known| known.is_in_place_of(&row)) {
                Some(known) => *known = row,
                None => table.rows.push(row),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(title: &str, rows: &[(&str, f64)]) -> Table {
        let row = |&(label, russet): &(&str, f64)| Row::new(label, "s", None, Sample { russet, ..Sample::default() });
        Table { title: title.into(), baseline: None, rows: rows.iter().map(row).collect() }
    }

    #[test]
    fn a_partial_run_changes_only_its_own_rows() {
        let mut results = Results { tables: vec![table("4", &[("a", 1.0), ("b", 2.0)]), table("8", &[("a", 3.0)])] };
        results.update(table("4", &[("c", 5.0), ("a", 4.0)]));
        results.update(table("16", &[("a", 6.0)]));
        let expected =
            [table("4", &[("a", 4.0), ("b", 2.0), ("c", 5.0)]), table("8", &[("a", 3.0)]), table("16", &[("a", 6.0)])];
        assert_eq!(results.tables, expected);
    }
}
