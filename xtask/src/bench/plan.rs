//! What each suite measures, and its targets.

use clap::ValueEnum;

use super::Device;
use super::limit::Precision;
use super::measure::Metric;
use super::peer::Setup;
use super::results::Target;
use super::shape::{Family, GPT_OSS_20B_CUT, LLAMA_1B, QWEN3_4B, QWEN3_5_08B, SMOLLM2_360M, Shape};

/// A group of measurements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Suite {
    /// The serving workloads beside the peer, and start-up, memory and idle use
    Serving,
    /// Random 4-bit weights in the shapes of four larger models, against the machine's ceilings
    Shapes,
    /// From 1 to 64 clients
    Clients,
    /// Every feature and interface, beside the plain request
    Features,
    /// Beside the peer, with neither and with both speculating; then beside Russet with `--speculation off`
    Speculation,
    /// Questions about a picture to SmolVLM-256M in bf16, beside the peer
    Vision,
}

#[derive(Clone, Copy)]
pub enum Model {
    /// SmolLM2-360M-Instruct.
    Text,
    /// SmolVLM-256M-Instruct.
    Vision,
    Random(Shape),
}

impl Model {
    /// What the machine's limits are worked out from.
    pub fn shape(self) -> Option<Shape> {
        match self {
            Self::Text => Some(SMOLLM2_360M),
            Self::Vision => None,
            Self::Random(shape) => Some(shape),
        }
    }
}

/// Measurements of one model that share a table.
pub struct Plan {
    pub title: String,
    pub model: Model,
    pub precision: Precision,
    /// False where speculation would blur a comparison, by guessing the loops that some outputs fall into.
    pub speculates: bool,
    /// The heading of the column that Russet is compared with.
    pub baseline: Option<&'static str>,
    pub cases: Vec<Case>,
}

impl Plan {
    /// The name of the shape, if the weights are random.
    pub fn random_shape(&self) -> Option<&'static str> {
        if let Model::Random(shape) = self.model { Some(shape.name) } else { None }
    }

    pub fn has_peer(&self) -> bool {
        self.cases.iter().any(|case| matches!(case.kind, Kind::Load { baseline: Some(Baseline::Peer(_)), .. }))
    }
}

/// One run of the load generator a round, or two to compare.
pub struct Case {
    /// What `--workload` calls it.
    pub name: &'static str,
    pub kind: Kind,
}

pub enum Kind {
    Load {
        arguments: String,
        baseline: Option<Baseline>,
        figures: Vec<Figure>,
    },
    /// Start-up time, resident memory and idle use.
    Footprint,
}

pub enum Baseline {
    /// The same load on the peer.
    Peer(Setup),
    /// The same load on a second Russet, with `--speculation off`.
    NoSpeculation,
}

/// One row of a table.
pub struct Figure {
    pub label: String,
    pub metric: Metric,
    pub target: Option<Target>,
}

impl Suite {
    /// The precision of the suite's models, if they come in only one.
    pub fn only_precision(self) -> Option<Precision> {
        match self {
            Self::Shapes | Self::Features => Some(Precision::Four),
            Self::Vision => Some(Precision::Bf16),
            _ => None,
        }
    }

    pub fn plans(self, device: Device, precision: Precision) -> Vec<Plan> {
        let plan = |subject: &str, baseline, cases| Plan {
            title: format!("{subject}, {}, {}", precision.label(), device.label()),
            model: Model::Text,
            precision,
            speculates: true,
            baseline,
            cases,
        };
        // `mlx_lm.server` neither speculates from n-grams nor reads images.
        let llama = |setup| (device != Device::Mlx).then_some(Baseline::Peer(setup));
        match self {
            Self::Serving => vec![plan("Serving", Some(device.peer()), serving(device, precision))],
            Self::Clients => vec![plan("Number of clients", None, clients())],
            // It keeps its servers from round to round, and so has a plan of its own.
            Self::Features => Vec::new(),
            Self::Shapes => Vec::from([LLAMA_1B, QWEN3_4B, QWEN3_5_08B, GPT_OSS_20B_CUT].map(|shape| Plan {
                model: Model::Random(shape),
                speculates: false,
                ..plan("Random weights in larger shapes", None, shapes(&shape))
            })),
            Self::Speculation => {
                let beside_peer = llama(Setup::Speculating).map(|peer| edit(peer, 1.0));
                let single = serving(device, precision).into_iter().filter(|case| case.name == "single").collect();
                vec![
                    Plan { speculates: false, ..plan("Neither side speculating", Some(device.peer()), single) },
                    plan("Speculation beside the peer's", Some(device.peer()), beside_peer.into_iter().collect()),
                    plan("Speculation on and off", Some("Russet without it"), speculation()),
                ]
            }
            Self::Vision => {
                vec![Plan { model: Model::Vision, ..plan("Images", Some(device.peer()), vision(llama(Setup::Plain))) }]
            }
        }
    }
}

fn case(name: &'static str, arguments: &str, baseline: Option<Baseline>, figures: Vec<Figure>) -> Case {
    Case { name, kind: Kind::Load { arguments: format!("--workload {arguments}"), baseline, figures } }
}

fn figure(workload: &str, label: &str, metric: Metric, target: Option<Target>) -> Figure {
    Figure { label: format!("`{workload}`: {label}"), metric, target }
}

/// A row's label and metric, and the speed-up over llama.cpp that it should have at 4 bits.
type ServingRow = (&'static str, Metric, f64);

/// The serving workloads, each with the peer's best setup for it.
const SERVING: [(&str, Setup, &[ServingRow]); 6] = [
    ("single", Setup::Plain, &[("one stream", Metric::StreamRate, 2.0)]),
    ("prefill", Setup::Plain, &[("512-token prompts", Metric::Rate, 3.0)]),
    (
        "long",
        Setup::Plain,
        &[("first token after 4,096", Metric::FirstToken, 3.0), ("the stream's rate there", Metric::StreamRate, 5.0)],
    ),
    ("burst", Setup::Batched, &[("10 short prompts at once", Metric::Rate, 3.0)]),
    ("serve", Setup::Batched, &[("16 clients", Metric::Rate, 3.0)]),
    ("agents", Setup::Plain, &[("8 clients on a shared prefix", Metric::Rate, 5.0)]),
];

fn serving(device: Device, precision: Precision) -> Vec<Case> {
    let loads = SERVING.map(|(name, setup, rows)| {
        let row = |&(label, metric, at_four_bits): &ServingRow| {
            let speedup = match (device, precision, name) {
                (Device::Avx2, _, "single" | "prefill" | "serve") => Some(1.0),
                (Device::Avx2 | Device::Mlx, ..) | (_, Precision::Eight, "single") => None,
                (_, Precision::Bf16, "prefill") => Some(1.4),
                (_, Precision::Bf16, _) => Some(1.0),
                _ => Some(at_four_bits),
            };
            figure(name, label, metric, speedup.map(Target::Speedup))
        };
        case(name, name, Some(Baseline::Peer(setup)), rows.iter().map(row).collect())
    });
    // First, while the cache is empty.
    [Case { name: "footprint", kind: Kind::Footprint }].into_iter().chain(loads).collect()
}

fn edit(baseline: Baseline, speedup: f64) -> Case {
    let figures = vec![
        figure("edit", "one stream", Metric::StreamRate, Some(Target::Speedup(speedup))),
        figure("edit", "reply copied from the prompt", Metric::Copied, None),
    ];
    case("edit", "edit", Some(baseline), figures)
}

fn speculation() -> Vec<Case> {
    let others = SERVING.map(|(name, _, rows)| {
        let row = |&(label, metric, _): &ServingRow| figure(name, label, metric, Some(Target::Speedup(0.97)));
        case(name, name, Some(Baseline::NoSpeculation), rows.iter().map(row).collect())
    });
    let keys = figure("schema-keys", "one stream", Metric::StreamRate, Some(Target::Speedup(2.0)));
    let keys = case("schema-keys", "schema-keys", Some(Baseline::NoSpeculation), vec![keys]);
    [edit(Baseline::NoSpeculation, 2.0), keys].into_iter().chain(others).collect()
}

fn vision(baseline: Option<Baseline>) -> Vec<Case> {
    let figures = vec![
        figure("vision", "first token", Metric::FirstToken, Some(Target::Speedup(1.5))),
        figure("vision", "a second question", Metric::FollowUp, Some(Target::AtMost(10.0))),
        figure("vision", "both prompts", Metric::PromptTokens, None),
    ];
    vec![case("vision", "vision", baseline, figures)]
}

fn shapes(shape: &Shape) -> Vec<Case> {
    let load = |name, metric, percent| {
        let figure =
            Figure { label: format!("{}: `{name}`", shape.name), metric, target: Some(Target::Share(percent)) };
        case(name, name, None, vec![figure])
    };
    let (memory, arithmetic) = if matches!(shape.family, Family::Llama {}) { (80.0, 50.0) } else { (70.0, 40.0) };
    vec![load("single", Metric::StreamRate, memory), load("prefill", Metric::Rate, arithmetic)]
}

fn clients() -> Vec<Case> {
    let load = |clients| {
        let figure = Figure { label: format!("`burst` of {clients}"), metric: Metric::Rate, target: None };
        case("burst", &format!("burst --clients {clients}"), None, vec![figure])
    };
    [1, 2, 3, 5, 7, 16, 64].map(load).into()
}
