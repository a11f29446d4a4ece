//! Sampling on the device, against probabilities worked out here, and sequences that share a session.

use flowg_llm::{Engine, Request, Sampling};

use crate::{DEVICES, counting, load, prompt, successor, with_table};

const VOCABULARY: usize = 300;
const SLOTS: usize = 32;

/// The probability of each token, by the definitions of the settings.
fn probabilities(logits: &[f32], sampling: &Sampling) -> Vec<f64> {
    let mut order: Vec<_> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    order.truncate(if sampling.top_k == 0 { usize::MAX } else { sampling.top_k });
    let (peak, mut before) = (logits[order[0]], 0.0);
    let weight = |token: usize| f64::from(logits[token] - peak).exp();
    let goal = f64::from(sampling.top_p) * order.iter().map(|&token| weight(token)).sum::<f64>();
    let mut weights = vec![0.0; logits.len()];
    for token in order {
        if before < goal && weight(token) >= sampling.min_p.into() {
            weights[token] = weight(token).powf(f64::from(sampling.temperature).recip());
        }
        before += weight(token);
    }
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

fn generate(engine: &mut Engine, session: &mut dyn flowg_runtime::Session) -> Vec<Vec<u32>> {
    let mut texts = vec![Vec::new(); engine.slots()];
    while engine.running() > 0 {
        engine.step(session).unwrap().into_iter().for_each(|output| texts[output.slot].push(output.token.unwrap()));
    }
    texts
}

#[test]
fn draws_follow_the_filtered_distribution_and_the_seed() {
    let logits: Vec<_> = (0..VOCABULARY).map(|token| -1.2 * (((token * 7 + 5) % VOCABULARY + 1) as f32).ln()).collect();
    let model = with_table(VOCABULARY, |_, token| logits[token]);
    for device in ["cpu", "vulkan"] {
        let mut engine = Engine::new(&model, Some(SLOTS)).unwrap();
        let mut session = load(device, engine.workload());
        for (temperature, top_k, top_p, min_p) in
            [(0.7, 0, 1.0, 0.0), (2.0, 5, 1.0, 0.0), (1.0, 40, 0.8, 0.0), (3.0, 0, 0.6, 0.0), (1.5, 100, 1.0, 0.05)]
        {
            let mut sampling = Sampling::default();
            (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p) = (temperature, top_k, top_p, min_p);
            let mut start = |engine: &mut Engine, seed| {
                sampling.seed = seed << 32;
                engine.start(&[0], 50, sampling).unwrap().slot
            };
            let slots: Vec<_> = (0..SLOTS as u64).map(|seed| start(&mut engine, seed)).collect();
            let texts = generate(&mut engine, &mut *session);
            let alone = start(&mut engine, 3);
            assert_eq!(generate(&mut engine, &mut *session)[alone], texts[slots[3]], "{device}");

            let draws = texts.concat();
            for (token, probability) in probabilities(&logits, &sampling).into_iter().enumerate() {
                let count = draws.iter().filter(|&&drawn| drawn as usize == token).count() as f64;
                let mean = probability * draws.len() as f64;
                let room = if mean == 0.0 { 0.0 } else { 4.0 * mean.sqrt() + 3.0 };
                assert!((count - mean).abs() <= room, "{device}, {sampling:?}: {count} of {token}, not {mean}");
            }
        }
    }
}

#[test]
fn penalties_move_the_choice_on() {
    let model = with_table(5, |_, token| [3.0, 2.0, 1.2, -1.0, -4.0][token]);
    for device in DEVICES {
        let mut engine = Engine::new(&model, Some(3)).unwrap();
        let mut samplings = [Sampling::default(); 3];
        (samplings[0].repetition_penalty, samplings[1].frequency_penalty, samplings[2].presence_penalty) =
            (2.0, 0.7, 9.0);
        let slots = samplings.map(|sampling| engine.start(&[0], 5, sampling).unwrap().slot);
        let mut session = load(device, engine.workload());
        let texts = generate(&mut engine, &mut *session);
        assert_eq!(slots.map(|slot| &texts[slot][..]), [[1, 0, 0, 0, 0], [0, 0, 1, 0, 1], [0, 1, 2, 3, 4]], "{device}");
    }
}

#[test]
fn long_and_short_prompts_run_together() {
    for device in DEVICES {
        let mut engine = Engine::new(&counting(1.0), Some(4)).unwrap();
        let mut session = load(device, engine.workload());
        let started = [1100, 1, 513, 30].map(|length| (length, engine.start(&prompt(length), 9, Sampling::default())));
        assert!(engine.start(&[1], 1, Sampling::default()).is_err());
        let texts = generate(&mut engine, &mut *session);
        for (length, started) in started {
            let mut text = prompt(length);
            (0..9).for_each(|_| text.push(successor(text[text.len() - 1], text.len() - 1)));
            assert_eq!(texts[started.unwrap().slot], text[length..], "{device}, {length}");
        }
    }
}

#[test]
fn log_probabilities_are_the_models_own_whatever_moves_the_choice() {
    let logit = |row: usize, token: usize| ((row * 31 + token * 7) % VOCABULARY) as f32 / 50.0;
    let logprob = |text: &[u32], token: u32| {
        let row = (text[text.len() - 1] as usize + text.len() - 1) % VOCABULARY;
        let total: f64 = (0..VOCABULARY).map(|other| f64::from(logit(row, other)).exp()).sum();
        f64::from(logit(row, token as usize)) - total.ln()
    };
    // More sequences than there are spare rows, and prompts that are scored in several runs.
    for (device, slots) in [("cpu", 70), ("vulkan", 3), ("ref", 2)] {
        let mut engine = Engine::new(&with_table(VOCABULARY, logit), Some(slots)).unwrap();
        let mut session = load(device, engine.workload());
        let mut texts: Vec<_> = (0..slots).map(|slot| prompt([150, 1, 70].get(slot).map_or(2, |&len| len))).collect();
        for (slot, text) in texts.iter().enumerate() {
            let mut request = Request::new(&text[..], 3, Sampling::default());
            (request.logprobs, request.scores_prompt) = (Some(slot % 21), slot < 4);
            request.bias = if slot == 1 { vec![] } else { vec![(8, 60.0), (9, 100.0), (9, f32::NEG_INFINITY)] };
            engine.submit(request).unwrap();
        }
        let lengths: Vec<_> = texts.iter().map(Vec::len).collect();
        while engine.running() > 0 {
            for output in engine.step(&mut *session).unwrap() {
                let (slot, token) = (output.slot, output.token.unwrap());
                let is_scored = slot < 4 && texts[slot].len() == lengths[slot];
                assert_eq!(output.prompt_logprobs.len(), if is_scored { lengths[slot] - 1 } else { 0 });
                assert!(slot == 1 || token == 8);
                texts[slot].push(token);
                let text = &texts[slot];
                for (position, given) in
                    (1..).zip(&output.prompt_logprobs).chain([(text.len() - 1, &output.logprobs.unwrap())])
                {
                    let mut order: Vec<_> = (0..VOCABULARY as u32).collect();
                    order.sort_by_key(|&token| {
                        VOCABULARY
                            - ((text[position - 1] as usize + position - 1) * 31 + token as usize * 7) % VOCABULARY
                    });
                    assert!(given.top.iter().map(|top| top.0).eq(order.into_iter().take(slot % 21)), "{device}");
                    for (token, value) in given.top.iter().copied().chain([(text[position], given.chosen)]) {
                        assert!(
                            (f64::from(value) - logprob(&text[..position], token)).abs() < 1e-4,
                            "{device}, {position}"
                        );
                    }
                }
            }
        }
        assert!(texts.iter().zip(lengths).all(|(text, length)| text.len() == length + 3));
    }
}
