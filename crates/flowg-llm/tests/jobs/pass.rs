//! Embeddings in, and hidden states out.

use flowg_ir::{CompareOp, DType, Dim, Module};
use flowg_llm::contract::Outputs;
use flowg_llm::{Contract, Error, ForwardPass, Generation, LanguageModel, Rows, Sampling, Segment};
use flowg_runtime::Model;

use super::{DEVICES, counting, load};

/// A token's embedding is its id, twice. The hidden state adds the position, and the two logits are its square.
fn with_both_ports() -> LanguageModel {
    let build = || -> flowg_ir::Result<Module> {
        let (mut contract, mut module) = (Contract::new(2, 2000), Module::new());
        (contract.embedding_width, contract.hidden_width) = (Some(2), Some(2));
        let (mut b, inputs) = contract.begin(&mut module)?;
        let [tokens, positions] = [inputs.tokens, inputs.positions].map(|ids| {
            let column = b.reshape(ids, [b.ty(ids).elements(), Dim::from(1)]).unwrap();
            b.cast(column, DType::F32).unwrap()
        });
        let zero = b.literal(0, DType::F32)?;
        let is_given = b.compare(CompareOp::Lt, tokens, zero)?;
        let embedded = b.select(is_given, inputs.embeddings.unwrap(), tokens)?;
        let all = b.add(embedded, positions)?;
        let hidden = b.gather(all, &[inputs.wanted])?;
        let mut outputs = Outputs::new(b.mul(hidden, hidden)?);
        outputs.hidden = Some(hidden);
        let forward = Contract::end(b, outputs)?;
        module.add_function(forward).map(|()| module)
    };
    LanguageModel::new(Model::from_module("both", build().unwrap())).unwrap()
}

#[test]
fn tokens_and_embeddings_mix_across_chunks() {
    let (ones, given) = ([1; 500], Vec::from_iter((0..60).map(|number| number as f32)));
    let segments = [Segment::Tokens(&ones), Segment::Embeddings(&given), Segment::Tokens(&[0])];
    let embedded = [&[1.0; 1000][..], &given, &[0.0; 2]].concat();
    let hidden = Vec::from_iter(embedded.iter().zip(0..).map(|(x, index)| x + (index / 2) as f32));
    let logits = Vec::from_iter(hidden.iter().map(|x| x * x));
    for device in DEVICES {
        for (rows, wanted) in [(Rows::Hidden, &hidden), (Rows::Logits, &logits)] {
            let job = ForwardPass::new(&with_both_ports(), &segments, rows).unwrap();
            let got: Vec<_> = job.run(&mut *load(device, job.workload())).flat_map(|x| x.unwrap().to_f32()).collect();
            assert!(got == *wanted, "{device}, {rows:?}");
        }
    }
}

#[test]
fn other_jobs_need_neither_port() {
    let job = Generation::new(&with_both_ports(), &[1, 1], 3, Sampling::default()).unwrap();
    assert_eq!(job.run(&mut *load("cpu", job.workload())).map(Result::unwrap).collect::<Vec<_>>(), [0; 3]);
}

#[test]
fn what_the_contract_lacks_is_refused() {
    let refusal = |model, segment, rows| ForwardPass::new(model, &[segment], rows).err().unwrap();
    let (plain, both) = (counting(1.0), with_both_ports().with_context(2));
    for (model, segment, rows, cause) in [
        (&plain, Segment::Tokens(&[1]), Rows::Hidden, "give_hidden_states"),
        (&plain, Segment::Embeddings(&[1.0]), Rows::Logits, "take_embeddings"),
        (&both, Segment::Embeddings(&[1.0; 3]), Rows::Logits, "no whole embeddings of 2"),
        (&both, Segment::Embeddings(&[1.0, f32::NAN]), Rows::Logits, "not finite"),
        (&both, Segment::Tokens(&[2]), Rows::Logits, "out of range"),
    ] {
        assert!(refusal(model, segment, rows).to_string().contains(cause), "{cause}");
    }
    let long = refusal(&both, Segment::Tokens(&[0; 3]), Rows::Hidden);
    assert!(matches!(long, Error::TooLong { tokens: 3, context: 2, .. }));

    let mut module = plain.model().module().unwrap().clone();
    module.metadata_mut().set("llm.hidden_width", 4);
    let broken = LanguageModel::new(Model::from_module("m", module)).err().unwrap().to_string();
    assert!(broken.contains("hidden: f32[O, 4]"), "{broken}");
}
