//! The routes of the Open Inference Protocol, and the two of Triton's own that its clients use to look around.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{get, post};
use flowg_ir::Type;
use serde::Deserialize;
use serde_json::{Value, json};

use super::interface::Interface;
use super::{Graphing, VERSION, inference, tensors};
use crate::admission::{Admitted, admit_to};
use crate::refusal::{self, Checked, Refusal};
use crate::{Context, Shared, body, jobs};

#[derive(Deserialize)]
struct Address {
    name: String,
    version: Option<String>,
}

impl Address {
    fn find(&self, shared: &Shared) -> Checked<Arc<Graphing>> {
        let graphs = || shared.models.of_kind::<Graphing>();
        let Some((_, graph)) = graphs().find(|(name, _)| *name == self.name) else {
            let (name, names) = (format!("{:.100}", self.name), Vec::from_iter(graphs().map(|(name, _)| name)));
            return Err(Refusal::unknown_model(format!("there is no graph {name:?}; this server's are {names:?}")));
        };
        let is_known = self.version.as_ref().is_none_or(|version| version == VERSION);
        is_known.then_some(graph).ok_or_else(|| Refusal::unknown_model(format!("the only version is {VERSION}")))
    }
}

/// A free axis has the length -1.
fn lengths(ty: &Type) -> Vec<i64> {
    ty.shape().iter().map(|dim| dim.as_const().unwrap_or(-1)).collect()
}

/// The inputs and the outputs that are tensors, as `describe` writes them, which is also told if a port is optional.
fn ports(interface: &Interface, describe: impl Fn(&str, &Type, bool) -> Value) -> [Value; 2] {
    let inputs =
        interface.inputs.iter().filter_map(|input| Some(describe(&input.name, input.ty.as_ref()?, input.has_default)));
    [inputs.collect(), interface.outputs.iter().map(|(name, ty)| describe(name, ty, false)).collect()]
}

async fn metadata(State(shared): Context, Path(address): Path<Address>) -> Checked<Response> {
    let [inputs, outputs] = ports(
        &address.find(&shared)?.interface,
        |name, ty, _| json!({"name": name, "datatype": tensors::datatype(ty.dtype()), "shape": lengths(ty)}),
    );
    let name = address.name;
    Ok(refusal::json(
        &json!({"name": name, "versions": [VERSION], "platform": "flowg", "inputs": inputs, "outputs": outputs}),
    ))
}

/// A `max_batch_size` of 0 says that the shapes are whole, with no axis implied in front.
async fn config(State(shared): Context, Path(address): Path<Address>) -> Checked<Response> {
    let graph = address.find(&shared)?;
    let [inputs, outputs] = ports(&graph.interface, |name, ty, is_optional| {
        let mut port =
            json!({"name": name, "data_type": format!("TYPE_{}", tensors::datatype(ty.dtype())), "dims": lengths(ty)});
        if is_optional {
            port["optional"] = true.into();
        }
        port
    });
    let mut config =
        json!({"name": address.name, "platform": "flowg", "max_batch_size": 0, "input": inputs, "output": outputs});
    if graph.is_batched {
        config["dynamic_batching"] = json!({});
    }
    Ok(refusal::json(&config))
}

async fn ready(State(shared): Context, Path(address): Path<Address>) -> Checked<Response> {
    address.find(&shared).map(|_| refusal::json(&json!({"name": address.name, "ready": true})))
}

async fn index(State(shared): Context) -> Response {
    let graphs = shared.models.of_kind::<Graphing>();
    refusal::json(&graphs.map(|(name, _)| json!({"name": name, "version": VERSION, "state": "READY"})).collect())
}

async fn infer(State(shared): Context, Path(address): Path<Address>, request: Request) -> Checked<Response> {
    let (head, body) = request.into_parts();
    let (body, headers) = (body::read(&shared, &head, body).await?, head.headers.clone());
    address.find(&shared)?;
    let parse = move |Graphing { interface, .. }: &Graphing, _: &_| {
        let (inputs, wanted) = inference::parse(&headers, &body)?;
        if !interface.outputs.is_empty() {
            wanted.among(&Vec::from_iter(interface.outputs.iter().map(|(name, _)| &**name)))?;
        }
        Ok((interface.task(inputs)?, wanted, body))
    };
    // While the body is held, the inputs count against the memory for bodies.
    let Admitted { name, endpoint, parsed: (task, wanted, _body), place } =
        admit_to(&shared, &head, Some(&address.name), parse).await?;
    let results = jobs::ask(&endpoint.jobs, task, place).await?;
    jobs::render(move || wanted.response(&name, &results)).await
}

pub(crate) fn routes() -> Router<Arc<Shared>> {
    let server = json!({"name": "flowg", "version": env!("CARGO_PKG_VERSION"), "extensions": ["binary_tensor_data"]});
    let router = Router::new()
        .route("/v2", get(async move || refusal::json(&server)))
        .route("/v2/repository/index", post(index));
    ["/v2/models/{name}", "/v2/models/{name}/versions/{version}"].into_iter().fold(router, |router, model| {
        router
            .route(model, get(metadata))
            .route(&format!("{model}/config"), get(config))
            .route(&format!("{model}/ready"), get(ready))
            .route(&format!("{model}/infer"), post(infer))
    })
}

/// The routes that need no key.
pub(crate) fn probes() -> Router<Arc<Shared>> {
    let ready = async |State(shared): Context| match shared.stopper.is_stopping() {
        true => Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down")),
        false => Ok(refusal::json(&json!({"ready": true}))),
    };
    Router::new()
        .route("/v2/health/live", get(async || refusal::json(&json!({"live": true}))))
        .route("/v2/health/ready", get(ready))
}

/// The body of a refusal on `path`, if that is one of this protocol's.
pub(crate) fn error_body(path: &str, refusal: &Refusal) -> Option<Value> {
    let is_own = path == "/v2" || path.starts_with("/v2/") && path != "/v2/rerank";
    is_own.then(|| json!({"error": refusal.message}))
}
