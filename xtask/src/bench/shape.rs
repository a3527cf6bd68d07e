//! Model shapes, and the weights and state that they imply.

use serde::Serialize;

/// The sizes of a model, named as in `config.json`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Shape {
    #[serde(skip)]
    pub name: &'static str,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub head_dim: usize,
    pub vocab_size: usize,
    #[serde(flatten)]
    pub family: Family,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(untagged)]
pub enum Family {
    Llama {},
    Qwen35(Recurrent),
    GptOss(Experts),
}

/// The layers between those that have attention.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Recurrent {
    full_attention_interval: usize,
    linear_num_key_heads: usize,
    linear_num_value_heads: usize,
    linear_key_head_dim: usize,
    linear_value_head_dim: usize,
    linear_conv_kernel_dim: usize,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Experts {
    pub num_local_experts: usize,
    pub num_experts_per_tok: usize,
}

pub const SMOLLM2_360M: Shape = Shape {
    name: "SmolLM2-360M-Instruct",
    hidden_size: 960,
    intermediate_size: 2560,
    num_hidden_layers: 32,
    num_attention_heads: 15,
    num_key_value_heads: 5,
    head_dim: 64,
    vocab_size: 49_152,
    family: Family::Llama {},
};

pub const SMOLLM2_135M: Shape = Shape {
    name: "SmolLM2-135M-Instruct",
    hidden_size: 576,
    intermediate_size: 1536,
    num_hidden_layers: 30,
    num_attention_heads: 9,
    num_key_value_heads: 3,
    ..SMOLLM2_360M
};

pub const LLAMA_1B: Shape = Shape {
    name: "Llama-3.2-1B",
    hidden_size: 2048,
    intermediate_size: 8192,
    num_hidden_layers: 16,
    num_attention_heads: 32,
    num_key_value_heads: 8,
    head_dim: 64,
    vocab_size: 128_256,
    family: Family::Llama {},
};

pub const QWEN3_4B: Shape = Shape {
    name: "Qwen3-4B",
    hidden_size: 2560,
    intermediate_size: 9728,
    num_hidden_layers: 36,
    num_attention_heads: 32,
    num_key_value_heads: 8,
    head_dim: 128,
    vocab_size: 151_936,
    family: Family::Llama {},
};

pub const QWEN3_5_08B: Shape = Shape {
    name: "Qwen3.5-0.8B",
    hidden_size: 1024,
    intermediate_size: 3584,
    num_hidden_layers: 24,
    num_attention_heads: 8,
    num_key_value_heads: 2,
    head_dim: 256,
    vocab_size: 248_320,
    family: Family::Qwen35(Recurrent {
        full_attention_interval: 4,
        linear_num_key_heads: 16,
        linear_num_value_heads: 16,
        linear_key_head_dim: 128,
        linear_value_head_dim: 128,
        linear_conv_kernel_dim: 4,
    }),
};

pub const GPT_OSS_20B_CUT: Shape = Shape {
    name: "gpt-oss-20b-4-layers",
    hidden_size: 2880,
    intermediate_size: 2880,
    num_hidden_layers: 4,
    num_attention_heads: 64,
    num_key_value_heads: 8,
    head_dim: 64,
    vocab_size: 201_088,
    family: Family::GptOss(Experts { num_local_experts: 32, num_experts_per_tok: 4 }),
};

/// One layer's tensors, named as mlx-lm names them within it.
pub struct Layer {
    /// The projections that feed attention or the recurrence.
    pub inputs: Vec<Matrix>,
    /// The matrices after that.
    pub outputs: Vec<Matrix>,
    /// The name and shape of everything else.
    pub floats: Vec<(&'static str, Vec<usize>)>,
}

#[derive(Clone, Copy)]
pub struct Matrix {
    pub name: &'static str,
    pub rows: usize,
    pub columns: usize,
    pub role: Role,
}

#[derive(Clone, Copy)]
pub enum Role {
    /// Stored at the checkpoint's precision.
    Dense,
    /// Stored at 8 bits.
    Router,
    /// One for each expert, stored as MXFP4.
    Expert(Experts),
}

impl Matrix {
    pub fn dense(name: &'static str, rows: usize, columns: usize) -> Self {
        Self { name, rows, columns, role: Role::Dense }
    }

    /// How many weights one token uses.
    pub fn active_weights(&self) -> usize {
        self.rows * self.columns * if let Role::Expert(experts) = self.role { experts.num_experts_per_tok } else { 1 }
    }
}

impl Shape {
    /// What layer `index` has in place of attention, if anything.
    pub fn recurrent(&self, index: usize) -> Option<Recurrent> {
        match self.family {
            Family::Qwen35(it) if !(index + 1).is_multiple_of(it.full_attention_interval) => Some(it),
            _ => None,
        }
    }

    pub fn layers(&self) -> impl Iterator<Item = Layer> {
        let hidden = self.hidden_size;
        (0..self.num_hidden_layers).map(move |index| {
            let mut layer = self.recurrent(index).map_or_else(|| self.attention(), |it| it.layer(hidden));
            layer.outputs.extend(self.feed_forward());
            layer
                .floats
                .extend(["input_layernorm.weight", "post_attention_layernorm.weight"].map(|it| (it, vec![hidden])));
            layer
        })
    }

    /// The embedding, or the output matrix.
    pub fn vocabulary(&self, name: &'static str) -> Matrix {
        Matrix::dense(name, self.vocab_size, self.hidden_size)
    }

    /// What a sequence of `tokens` keeps: 16-bit keys and values, as if no layer had a window, and recurrent state.
    pub fn state_bytes(&self, tokens: f64) -> f64 {
        let attention = tokens * (2 * 2 * self.num_key_value_heads * self.head_dim) as f64;
        (0..self.num_hidden_layers).map(|index| self.recurrent(index).map_or(attention, Recurrent::state_bytes)).sum()
    }

    fn attention(&self) -> Layer {
        let (hidden, heads, head_dim) = (self.hidden_size, self.num_attention_heads, self.head_dim);
        let (queries, keys) = (heads * head_dim, self.num_key_value_heads * head_dim);
        let norm = |name| (name, vec![head_dim]);
        let (gates, floats) = match self.family {
            Family::Llama {} => (0, Vec::new()),
            Family::Qwen35(_) => (queries, vec![norm("self_attn.q_norm.weight"), norm("self_attn.k_norm.weight")]),
            Family::GptOss(_) => (0, vec![("self_attn.sinks", vec![heads])]),
        };
        let inputs = [("self_attn.q_proj", queries + gates), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        let inputs = inputs.map(|(name, rows)| Matrix::dense(name, rows, hidden)).into();
        Layer { inputs, outputs: vec![Matrix::dense("self_attn.o_proj", hidden, queries)], floats }
    }

    fn feed_forward(&self) -> Vec<Matrix> {
        let (hidden, wide) = (self.hidden_size, self.intermediate_size);
        let block = |[gate, up, down]: [&'static str; 3], role| {
            [(gate, wide, hidden), (up, wide, hidden), (down, hidden, wide)].map(|(name, rows, columns)| Matrix {
                name,
                rows,
                columns,
                role,
            })
        };
        let Family::GptOss(experts) = self.family else {
            return block(["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"], Role::Dense).into();
        };
        let router =
            Matrix { name: "mlp.router", rows: experts.num_local_experts, columns: hidden, role: Role::Router };
        let names = ["mlp.experts.gate_proj", "mlp.experts.up_proj", "mlp.experts.down_proj"];
        [router].into_iter().chain(block(names, Role::Expert(experts))).collect()
    }
}

impl Recurrent {
    fn values(self) -> usize {
        self.linear_num_value_heads * self.linear_value_head_dim
    }

    fn channels(self) -> usize {
        2 * self.linear_num_key_heads * self.linear_key_head_dim + self.values()
    }

    /// The delta rule's matrices and the convolution's earlier inputs, in `f32`.
    fn state_bytes(self) -> f64 {
        (4 * (self.linear_key_head_dim * self.values() + (self.linear_conv_kernel_dim - 1) * self.channels())) as f64
    }

    fn layer(self, hidden: usize) -> Layer {
        let heads = self.linear_num_value_heads;
        let inputs = [
            ("linear_attn.in_proj_qkv", self.channels()),
            ("linear_attn.in_proj_z", self.values()),
            ("linear_attn.in_proj_b", heads),
            ("linear_attn.in_proj_a", heads),
        ];
        Layer {
            inputs: inputs.map(|(name, rows)| Matrix::dense(name, rows, hidden)).into(),
            outputs: vec![Matrix::dense("linear_attn.out_proj", hidden, self.values())],
            floats: vec![
                ("linear_attn.conv1d.weight", vec![self.channels(), self.linear_conv_kernel_dim, 1]),
                ("linear_attn.A_log", vec![heads]),
                ("linear_attn.dt_bias", vec![heads]),
                ("linear_attn.norm.weight", vec![self.linear_value_head_dim]),
            ],
        }
    }
}
