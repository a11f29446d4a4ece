//! The selective scan and the delta rule, in place. A few lanes keep one line of the state in registers while they pass
//! over the tokens, and exchange it with memory only where the sequence changes.

use flowg_ir::Dim;

use super::{Fused, Launch, known, run_length, sharing_lanes, threads};
use crate::kernel::{Index, Ty, Val};

/// Elements of a line that a lane holds, if there are enough lanes.
const OWN: u32 = 16;

pub(super) fn write<'k>(f: &Fused<'k>) -> Launch {
    let (k, (branch, node)) = (f.k, f.anchor());
    let (&[state, x, decay, b, c, sequences, ..], rate) = (node.operands(), node.operands().get(6)) else {
        unreachable!("the anchor is a recurrence")
    };
    let ([streams, heads, width, depth], [tokens, groups, _]) = (f.shape(state), f.shape(b)) else {
        unreachable!("the verifier checks ranks")
    };
    let (lines, sharing, run) = (known(&(heads * width)), known(heads) / known(groups), run_length(depth, 4));
    let runs = known(depth) / run;
    let most_lanes = sharing_lanes(f.target, known(depth)).min(known(depth).div_ceil(OWN).next_power_of_two());
    let lanes = run_length(&Dim::from(runs), most_lanes);
    let threads = threads(f.target, "map.threads", 128);
    let (launch, group) = Launch::line(k, lines.div_ceil(threads / lanes).into());
    let (number, lane) = (group * threads + k.threads(threads)).div_rem(lanes);
    let (exists, line) = (number.lt(lines), number.clamp(lines));
    let (head, feature) = line.div_rem(known(width));

    let buffer = f.written(&f.group.branches[1]);
    let own: Vec<Index<'k>> = (0..runs / lanes).map(|i| lane + i * lanes).collect();
    let held: Vec<_> =
        own.iter().map(|_| vec![(); run as usize].iter().map(|()| k.var(k.f32(0.0))).collect::<Vec<_>>()).collect();
    let place = |sequence: Val<'k>, i: Index<'k>| (sequence.index() * lines + line) * runs + i;
    let is_real = |sequence: Val<'k>| sequence.lt(f.dim(streams).val());
    let current = k.var(k.u32(u32::MAX));
    let leave = || {
        let sequence = current.get();
        k.when(exists & is_real(sequence), || {
            for (&i, held) in own.iter().zip(&held) {
                let words: Vec<_> = held.iter().map(|element| element.get().bits(Ty::U32)).collect();
                k.store(buffer, place(sequence, i), k.vector(&words));
            }
        });
    };
    let operands_of = |token: Index<'k>| {
        let features = own.iter().flat_map(|&i| (0..run).map(move |j| i * run + j));
        let pairs = features.flat_map(|n| [b, c].map(|operand| f.at(operand, &[token, head / sharing, n])));
        let rate = rate.map_or(k.f32(1.0), |&rate| f.at(rate, &[token, head]));
        let sequence = f.at(sequences, &[token]).bits(Ty::U32);
        let numbers = [sequence, f.at(x, &[token, head, feature]), f.at(decay, &[token, head]), rate];
        numbers.into_iter().chain(pairs).collect::<Vec<_>>()
    };
    // A token waits for the one before it, but its operands need not: they are requested one token ahead.
    let is_single = tokens.as_const() == Some(1);
    let first = k.prefetch(k.index(0).lt(f.dim(tokens)), || if is_single { vec![] } else { operands_of(k.index(0)) });
    let ahead: Vec<_> = first.into_iter().map(|operand| k.var(operand)).collect();
    k.repeat(f.dim(tokens), |token| {
        let operands = if is_single { operands_of(token) } else { ahead.iter().map(|operand| operand.get()).collect() };
        let next = if is_single { vec![] } else { operands_of((token + 1).clamp(f.dim(tokens))) };
        let (&[sequence, x, decay, given_rate], pairs) = operands.split_first_chunk().expect("it has four numbers");
        let pairs: &[[Val<'k>; 2]] = pairs.as_chunks().0;
        k.when(sequence.ne(current.get()), || {
            leave();
            current.set(sequence);
            k.when(is_real(sequence), || {
                for (&i, held) in own.iter().zip(&held) {
                    let words = k.load(buffer, run, place(sequence, i));
                    held.iter().zip(words.lanes()).for_each(|(element, word)| element.set(word.bits(Ty::F32)));
                }
            });
        });
        k.when(decay.eq(0.0), || held.iter().flatten().for_each(|element| element.set(k.f32(0.0))));
        let x = rate.map_or(x, |_| {
            let recalled = held.iter().flatten().zip(pairs).map(|(element, &[b, _])| element.get() * b);
            given_rate * (x - decay * k.sums_across(lanes, &[Val::sum(recalled)])[0])
        });
        let terms = held.iter().flatten().zip(pairs).map(|(element, &[b, c])| {
            let new = element.get().mul_add(decay, x * b);
            element.set(new);
            new * c
        });
        let y = is_real(sequence).select(k.sums_across(lanes, &[Val::sum(terms)])[0], 0.0);
        k.when(exists & lane.lt(1), || f.finish(branch, &[token, head], feature, &[vec![y]]));
        ahead.iter().zip(next).for_each(|(operand, next)| operand.set(next));
    });
    leave();
    launch
}
