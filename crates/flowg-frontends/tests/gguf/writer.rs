//! Writes small GGUF files.

use std::collections::BTreeMap;

#[derive(Clone)]
pub(crate) struct Tensor {
    /// Outermost axis first.
    pub shape: Vec<u64>,
    pub encoding: u32,
    pub data: Vec<u8>,
}

#[derive(Clone, Default)]
pub(crate) struct Gguf {
    /// Each value with its type number in front.
    pub metadata: BTreeMap<String, Vec<u8>>,
    pub tensors: BTreeMap<String, Tensor>,
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl Gguf {
    /// One layer of width 8, with 2 heads, 1 key-value head and 11 tokens.
    pub(crate) fn llama() -> Self {
        let mut file = Self::default()
            .text("general.architecture", "llama")
            .text("tokenizer.ggml.model", "no_vocab")
            .int("llama.block_count", 1)
            .int("llama.context_length", 32)
            .int("llama.embedding_length", 8)
            .int("llama.feed_forward_length", 12)
            .int("llama.attention.head_count", 2)
            .int("llama.attention.head_count_kv", 1)
            .float("llama.attention.layer_norm_rms_epsilon", 1e-5);
        let shapes: [(&str, &[u64]); 11] = [
            ("token_embd", &[11, 8]),
            ("output_norm", &[8]),
            ("blk.0.attn_norm", &[8]),
            ("blk.0.attn_q", &[8, 8]),
            ("blk.0.attn_k", &[4, 8]),
            ("blk.0.attn_v", &[4, 8]),
            ("blk.0.attn_output", &[8, 8]),
            ("blk.0.ffn_norm", &[8]),
            ("blk.0.ffn_gate", &[12, 8]),
            ("blk.0.ffn_up", &[12, 8]),
            ("blk.0.ffn_down", &[8, 12]),
        ];
        for (name, shape) in shapes {
            file = file.random(&format!("{name}.weight"), shape);
        }
        file
    }

    pub(crate) fn raw(mut self, key: &str, kind: u32, value: &[u8]) -> Self {
        self.metadata.insert(key.into(), [&kind.to_le_bytes(), value].concat());
        self
    }

    pub(crate) fn int(self, key: &str, value: u32) -> Self {
        self.raw(key, 4, &value.to_le_bytes())
    }

    pub(crate) fn float(self, key: &str, value: f32) -> Self {
        self.raw(key, 6, &value.to_le_bytes())
    }

    pub(crate) fn text(self, key: &str, value: &str) -> Self {
        self.raw(key, 8, &string(value))
    }

    /// An f32 tensor whose values follow from the number of tensors before it.
    pub(crate) fn random(self, name: &str, shape: &[u64]) -> Self {
        let mut state = self.tensors.len() as u32;
        let mut next = || {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (state >> 16) as f32 / 32768.0 - 1.0
        };
        self.tensor(name, shape, 0, (0..shape.iter().product()).flat_map(|_| next().to_le_bytes()).collect())
    }

    pub(crate) fn tensor(mut self, name: &str, shape: &[u64], encoding: u32, data: Vec<u8>) -> Self {
        self.tensors.insert(name.into(), Tensor { shape: shape.into(), encoding, data });
        self
    }

    pub(crate) fn without(mut self, name: &str) -> Self {
        assert!(self.metadata.remove(name).is_some() || self.tensors.remove(name).is_some());
        self
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        let counts = [self.tensors.len(), self.metadata.len()].map(|count| (count as u64).to_le_bytes());
        let (mut file, mut data) = ([b"GGUF\x03\0\0\0", counts.as_flattened()].concat(), Vec::new());
        for (key, value) in &self.metadata {
            file.extend([string(key), value.clone()].concat());
        }
        for (name, tensor) in &self.tensors {
            data.resize(data.len().next_multiple_of(32), 0);
            file.extend(string(name));
            file.extend((tensor.shape.len() as u32).to_le_bytes());
            file.extend(tensor.shape.iter().rev().flat_map(|length| length.to_le_bytes()));
            file.extend(tensor.encoding.to_le_bytes());
            file.extend((data.len() as u64).to_le_bytes());
            data.extend(&tensor.data);
        }
        file.resize(file.len().next_multiple_of(32), 0);
        [file, data].concat()
    }
}
