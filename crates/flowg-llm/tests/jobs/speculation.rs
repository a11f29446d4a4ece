//! Speculation must save steps, and change no token.

use flowg_llm::{DraftModel, Engine, Error, LanguageModel, Sampling};

use crate::{VOCABULARY, counting, load, prompt, warm, with_table};

/// The tokens after two prompts, and the steps that they took.
fn generate(model: &LanguageModel, draft: Option<&LanguageModel>, sampling: Sampling) -> ([Vec<u32>; 2], usize) {
    let mut engine = Engine::new(model, Some(2)).unwrap();
    let loaded = |workload: &_| Ok::<_, Error>(load("cpu", workload));
    let mut draft = draft.map(|draft| DraftModel::new(draft, &engine, loaded).unwrap());
    let (mut session, mut texts, mut steps) = (load("cpu", engine.workload()), [vec![], vec![]], 0);
    for length in [5, 40] {
        engine.start(&prompt(length), 300, sampling).unwrap();
    }
    while engine.running() > 0 {
        for output in engine.step_with(&mut *session, draft.as_mut()).unwrap() {
            texts[output.slot].push(output.token.unwrap());
            assert_eq!(output.is_last, texts[output.slot].len() == 300);
        }
        steps += 1;
    }
    (texts, steps)
}

#[test]
fn a_text_that_repeats_takes_fewer_steps_for_the_same_tokens() {
    let mut penalized = warm();
    penalized.frequency_penalty = 0.05;
    for sampling in [Sampling::default(), warm(), penalized] {
        let (expected, steps) = generate(&counting(7.0), None, sampling);
        let (texts, fewer) = generate(&counting(7.0).with_speculation(15), None, sampling);
        assert_eq!((texts, steps), (expected, 300));
        assert!(fewer < 200, "{fewer} steps with {sampling:?}");
    }
}

#[test]
fn a_draft_model_that_shares_the_noise_is_right_even_where_the_text_is_random() {
    let flat = |slope: f32| with_table(VOCABULARY, move |row, token| slope * ((row + token) % 3) as f32);
    let (expected, _) = generate(&flat(0.5), None, warm());
    let (texts, steps) = generate(&flat(0.5).with_speculation(15), Some(&flat(0.4)), warm());
    assert_eq!(texts, expected);
    assert!(steps < 100, "{steps} steps");
}
