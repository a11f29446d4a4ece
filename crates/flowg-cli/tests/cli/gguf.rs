//! Writes a one-layer Llama with random weights, whose tokens are the letters and one control token.

pub(crate) const VOCABULARY: u64 = 27;
const WIDTH: u64 = 32;
const ALIGNMENT: usize = 32;

/// The model, with the ways in which a test may spoil it.
pub(crate) struct Tiny {
    pub(crate) architecture: &'static str,
    pub(crate) without: &'static str,
    pub(crate) encoding: u32,
    pub(crate) offset: u64,
}

impl Default for Tiny {
    fn default() -> Self {
        Self { architecture: "llama", without: "", encoding: 0, offset: 0 }
    }
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn typed(kind: u32, value: &[u8]) -> Vec<u8> {
    [&kind.to_le_bytes(), value].concat()
}

fn array(kind: u32, items: Vec<Vec<u8>>) -> Vec<u8> {
    typed(9, &[typed(kind, &(items.len() as u64).to_le_bytes()), items.concat()].concat())
}

impl Tiny {
    fn metadata(&self) -> Vec<(&'static str, Vec<u8>)> {
        let (number, string) = (|value: u32| typed(4, &value.to_le_bytes()), |value| typed(8, &text(value)));
        let tokens = ('a'..='z').map(String::from).chain(["<turn>".into()]);
        let kinds = [1i32; 26].into_iter().chain([3]);
        vec![
            ("general.architecture", string(self.architecture)),
            ("llama.block_count", number(1)),
            ("llama.context_length", number(64)),
            ("llama.embedding_length", number(WIDTH as u32)),
            ("llama.feed_forward_length", number(WIDTH as u32)),
            ("llama.attention.head_count", number(2)),
            ("llama.attention.layer_norm_rms_epsilon", typed(6, &1e-5f32.to_le_bytes())),
            ("tokenizer.ggml.model", string("gpt2")),
            ("tokenizer.ggml.pre", string("gpt-2")),
            ("tokenizer.ggml.tokens", array(8, tokens.map(|token| text(&token)).collect())),
            ("tokenizer.ggml.token_type", array(5, kinds.map(|kind| kind.to_le_bytes().into()).collect())),
            ("tokenizer.ggml.merges", array(8, Vec::new())),
            ("tokenizer.chat_template", string("<turn>user{{ messages[0].content }}<turn>model")),
        ]
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        let norms = ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"].map(|name| (name.into(), vec![WIDTH]));
        let tables = ["token_embd", "output"].map(|name| (name.into(), vec![WIDTH, VOCABULARY]));
        let matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
            .map(|name| (format!("blk.0.{name}"), vec![WIDTH, WIDTH]));
        let tensors: Vec<_> =
            norms.into_iter().chain(tables).chain(matrices).filter(|(name, _)| name != self.without).collect();

        let metadata = self.metadata();
        let mut file = [
            &b"GGUF"[..],
            &3u32.to_le_bytes(),
            &(tensors.len() as u64).to_le_bytes(),
            &(metadata.len() as u64).to_le_bytes(),
        ]
        .concat();
        file.extend(metadata.into_iter().flat_map(|(key, value)| [text(key), value].concat()));
        let (mut data, mut state) = (Vec::new(), 1u32);
        for (name, shape) in tensors {
            file.extend(text(&format!("{name}.weight")));
            file.extend((shape.len() as u32).to_le_bytes());
            file.extend(shape.iter().flat_map(|length| length.to_le_bytes()));
            file.extend(typed(self.encoding, &(data.len() as u64 + self.offset).to_le_bytes()));
            for _ in 0..shape.iter().product() {
                state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                let noise = (state >> 8) as f32 / (1 << 24) as f32 - 0.5;
                data.extend((if shape.len() == 1 { 1.0 + noise } else { noise }).to_le_bytes());
            }
        }
        file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
        [file, data].concat()
    }
}
