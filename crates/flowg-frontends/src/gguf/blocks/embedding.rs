//! The two ends of a decoder: from tokens to the residual stream, and from that to logits.

use flowg_ir::{DType, Value};

use super::{Activation, Built, Decoder};
use crate::error::refuse;
use crate::gguf::source::Source;

/// After how many of the first layers an image has further rows to add.
pub(super) fn deepstack_layers(source: &Source) -> Built<usize> {
    const KEY: &str = "n_deepstack_layers";
    let count = source.optional_count(KEY)?.unwrap_or(0);
    if count > source.size("block_count")?.min(u8::MAX.into()) {
        refuse!(Malformed, "{} is {count}, more than there are layers", source.name(KEY));
    }
    Ok(count)
}

impl Decoder<'_> {
    /// The row of a table for each index.
    fn look_up(&mut self, table: Value, indices: Value) -> Built {
        let rows = self.b.gather(table, &[indices])?;
        Ok(self.b.cast(rows, DType::F32)?)
    }

    /// Part `part` of the row that is given for a token, or else its row of `otherwise`.
    fn given_or(&mut self, part: usize, otherwise: Value) -> Built {
        let (Some(given), width) = (self.inputs.embeddings, self.width) else { return Ok(otherwise) };
        let (tokens, given) = (self.wanted(self.inputs.tokens)?, self.wanted(given)?);
        self.formula([tokens, given, otherwise], |[tokens, given, otherwise]| {
            tokens.lt(0).unsqueeze(1).select(given.slice(1, part * width, width), otherwise)
        })
    }

    /// Each token's row of the embedding, or the row that is given in its place.
    pub(crate) fn embed(&mut self) -> Built {
        self.embed_scaled(1.0)
    }

    /// The same, with the embedding multiplied by `factor`. A given row is not, as in `transformers` and llama.cpp.
    pub(crate) fn embed_scaled(&mut self, factor: f64) -> Built {
        let embedding = self.matrix("token_embd", &[self.contract.vocabulary, self.width])?;
        self.embedding = Some(embedding);
        let rows = self.look_up(embedding.0, self.inputs.tokens)?;
        let rows = self.scale(rows, factor)?;
        self.given_or(0, rows)
    }

    /// Each token's row of the learned positions.
    pub(crate) fn embed_positions(&mut self) -> Built {
        let (table, _) = self.matrix("position_embd", &[self.context, self.width])?;
        self.look_up(table, self.inputs.positions)
    }

    /// `x` plus the rows that a vision tower has for the end of this layer.
    pub(crate) fn deepstack(&mut self, x: Value) -> Built {
        if self.layer() >= deepstack_layers(self.source)? || !self.contract.takes_images {
            return Ok(x);
        }
        let zero = self.b.literal(0, DType::F32)?;
        let rows = self.given_or(self.layer() + 1, zero)?;
        self.add(x, rows)
    }

    /// Gemma's inputs for each layer, `[T, layers, size]`, from the tokens and from their embeddings `x`.
    pub(crate) fn per_layer_inputs(&mut self, x: Value, size: usize) -> Built {
        let (shape, all) = ([self.layers, size], self.layers * size);
        let (table, _) = self.matrix("per_layer_token_embd", &[self.outputs_of("per_layer_token_embd")?, all])?;
        // A given row has a negative id, and so takes the row of padding, which is the first.
        let own = self.look_up(table, self.inputs.tokens)?;
        let own = self.shaped(own, shape)?;
        let projected = self.linear("per_layer_model_proj", x, all)?;
        let projected = self.scale(projected, (self.width as f64).sqrt().recip())?;
        let projected = self.shaped(projected, shape)?;
        let projected = self.norm("per_layer_proj_norm", projected)?;
        self.formula([own, projected], |[own, projected]| (projected + own * (size as f64).sqrt()) * 0.5f64.sqrt())
    }

    /// The update that this layer's part of those inputs makes, gated by `x`.
    pub(crate) fn per_layer_update(&mut self, x: Value, inputs: Value, size: usize) -> Built {
        let layer = self.layer();
        let own = self.formula([inputs], |[inputs]| inputs.at(1, layer))?;
        let own = self.wanted(own)?;
        let gate = self.linear("inp_gate", x, size)?;
        let gated = self.gate(gate, own, Activation::Gelu)?;
        let update = self.linear("proj", gated, self.width)?;
        self.norm("post_norm", update)
    }

    /// Applies the last norm and projects onto the vocabulary, with the embedding if there is no output matrix.
    pub(crate) fn logits(&mut self, x: Value) -> Built {
        self.logits_after("output_norm", x)
    }

    /// The same where the last norm has another name.
    pub(crate) fn logits_after(&mut self, norm: &str, x: Value) -> Built {
        self.narrow()?;
        let x = self.wanted(x)?;
        let x = self.norm(norm, x)?;
        self.hidden = self.contract.hidden_width.map(|_| x);
        let Some((tied, precision)) = self.embedding.filter(|_| !self.has("output")) else {
            return self.linear("output", x, self.contract.vocabulary);
        };
        self.mark("output");
        let logits = self.b.matmul(x, tied, true, precision)?;
        self.bias("output", logits)
    }

    /// `cap * tanh(x / cap)`, with the file's cap for logits or else the `usual` one. A cap of 0 is none.
    pub(crate) fn soft_cap(&mut self, x: Value, usual: f64) -> Built {
        match self.source.optional_number("final_logit_softcapping")?.unwrap_or(usual) {
            0.0 => Ok(x),
            cap => self.formula([x], |[x]| (x * cap.recip()).tanh() * cap),
        }
    }
}
