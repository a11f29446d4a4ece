//! The decompositions of the recurrences. That of the selective scan has no loop, and so takes work quadratic in the
//! tokens. That of the delta rule is a loop over them.

use super::Builder;
use crate::trace::Expr;
use crate::{BinaryOp, Combiner, CompareOp, DType, Dim, ReduceOp, Result, Type, Value};

impl Builder<'_> {
    /// `x` with an axis of one at each of these places in the result.
    fn with_ones(&mut self, x: Value, places: &[usize]) -> Result<Value> {
        let mut shape = self.ty(x).shape().to_vec();
        places.iter().for_each(|&place| shape.insert(place, Dim::from(1)));
        self.reshape(x, shape)
    }

    /// `factor * x`, where a factor of zero hides even an infinity or a NaN.
    fn faded(&mut self, factor: Value, x: Value) -> Result<Value> {
        let (zero, product) = (self.literal(0, DType::F32)?, self.mul(factor, x)?);
        let hides = self.compare(CompareOp::Eq, factor, zero)?;
        self.select(hides, zero, product)
    }

    /// From `[T, G, N]` to `[T, H, N]`.
    fn per_head(&mut self, x: Value, heads: &Dim) -> Result<Value> {
        let [tokens, groups, depth] = self.axes(x);
        let x = self.with_ones(x, &[2])?;
        let x = self.broadcast(x, [&tokens, &groups, &heads.floor_div(&groups), &depth])?;
        self.reshape(x, [&tokens, heads, &depth])
    }

    pub(super) fn expand_selective_scan(&mut self, operands: [Value; 6]) -> Result<Vec<Value>> {
        let [state, x, decay, b, c, sequences] = operands;
        let ([streams, heads, _, _], [tokens]) = (self.axes(state), self.axes(sequences));
        let (b, c) = (self.per_head(b, &heads)?, self.per_head(c, &heads)?);
        let (zero, one) = (self.literal(0, DType::F32)?, self.literal(1, DType::F32)?);

        // Pairs of tokens and a head, [t, u, H]: how much of what `u` adds is left at `t`, and at the end.
        let pair = Type::new(DType::I32, [&tokens, &tokens, &Dim::from(1)]);
        let (t, u) = (self.iota(pair.clone(), 0)?, self.iota(pair, 1)?);
        let (of_t, of_u) = (self.with_ones(sequences, &[1, 2])?, self.with_ones(sequences, &[0, 2])?);
        let same = self.compare(CompareOp::Eq, of_t, of_u)?;
        let (is_later, is_reached) = (self.compare(CompareOp::Gt, t, u)?, self.compare(CompareOp::Ge, t, u)?);
        let (fades, sees) =
            (self.binary(BinaryOp::And, same, is_later)?, self.binary(BinaryOp::And, same, is_reached)?);
        let (decay_t, decay_u) = (self.with_ones(decay, &[1])?, self.with_ones(decay, &[0])?);
        let steps = self.select(fades, decay_t, one)?;
        let left = self.scan(ReduceOp::Product, steps, 0)?;
        let left = self.select(sees, left, zero)?;
        let left_at_end = self.reduce(ReduceOp::Product, steps, 0)?;

        let (c_t, b_u) = (self.with_ones(c, &[1])?, self.with_ones(b, &[0])?);
        let overlap = self.mul(c_t, b_u)?;
        let overlap = self.reduce(ReduceOp::Sum, overlap, 3)?;
        let (overlap, left, x_u) =
            (self.with_ones(overlap, &[3])?, self.with_ones(left, &[3])?, self.with_ones(x, &[0])?);
        let terms = self.mul(overlap, x_u)?;
        let terms = self.faded(left, terms)?;
        let recent = self.reduce(ReduceOp::Sum, terms, 1)?;

        let (own, c_p) = (self.gather(state, &[sequences])?, self.with_ones(c, &[2])?);
        let earlier = self.mul(own, c_p)?;
        let earlier = self.reduce(ReduceOp::Sum, earlier, 3)?;
        let kept = self.select(sees, decay_u, one)?;
        let kept = self.reduce(ReduceOp::Product, kept, 1)?;
        let kept = self.with_ones(kept, &[2])?;
        let earlier = self.faded(kept, earlier)?;
        let (first, end) = (self.literal(0, DType::I32)?, self.dim_value(&streams, DType::I32)?);
        let (from_first, to_end) = (self.compare(CompareOp::Ge, of_t, first)?, self.compare(CompareOp::Lt, of_t, end)?);
        let (exists, y) = (self.binary(BinaryOp::And, from_first, to_end)?, self.add(recent, earlier)?);
        let y = self.select(exists, y, zero)?;

        // Sequences, tokens and heads: [S, u, H].
        let s = self.iota(Type::new(DType::I32, [&streams, &tokens, &Dim::from(1)]), 0)?;
        let belongs = self.compare(CompareOp::Eq, s, of_u)?;
        let kept = self.select(belongs, decay_u, one)?;
        let kept = self.reduce(ReduceOp::Product, kept, 1)?;
        let kept = self.with_ones(kept, &[2, 3])?;
        let old = self.faded(kept, state)?;
        let left = self.select(belongs, left_at_end, zero)?;
        let (left, x, b) = (self.with_ones(left, &[3, 4])?, self.with_ones(x, &[3])?, self.with_ones(b, &[2])?);
        let added = self.mul(x, b)?;
        let added = self.faded(left, added)?;
        let added = self.reduce(ReduceOp::Sum, added, 1)?;
        Ok(vec![self.add(old, added)?, y])
    }
}

pub(super) fn delta_rule<'t>(operands: &[Expr<'t>]) -> Vec<Expr<'t>> {
    let &[state, x, decay, b, c, sequences, rate] = operands else { unreachable!("the types have been checked") };
    let (tracer, tokens) = (x.tracer(), x.dim(0));
    let (zero, nothing) = (tracer.literal(0, DType::I32), tracer.zeros(DType::F32, x.shape()));
    if tokens.as_const() == Some(0) {
        return vec![state, nothing];
    }
    let iterate = || {
        let carried @ [token, states, ys] = [zero, state, x].map(|like| tracer.parameter(like.ty()));
        let [x, sequence] = [x, sequences].map(|operand| operand.gather(&[token]));
        let [decay, rate] = [decay, rate].map(|operand| operand.gather(&[token]).unsqueeze(1));
        let [b, c] = [b, c].map(|operand| operand.gather(&[token]).repeat(0, x.dim(0).floor_div(&b.dim(1))));
        let decay = decay.unsqueeze(2);
        let faded = decay.ne(0.0).select(decay * states.gather(&[sequence]), 0.0);
        let change = rate * (x - (faded * b.unsqueeze(1)).sum(2));
        let own = faded + change.unsqueeze(2) * b.unsqueeze(1);
        let y = (sequence.ge(0) & sequence.lt(state.dim(0))).select((own * c.unsqueeze(1)).sum(2), 0.0);
        let (states, ys) =
            (states.scatter(Combiner::Replace, own, &[sequence]), ys.scatter(Combiner::Replace, y, &[token]));
        Ok([carried.into(), vec![(token + 1).lt(tokens.clone()), token + 1, states, ys]])
    };
    let last = tracer.repeat(iterate, |_| (vec![zero.lt(tokens.clone()), zero, state, nothing], tokens.clone()));
    last.map_err(|fault| tracer.fail(fault)).map_or_else(|()| vec![state, x], |last| last[1..].into())
}
