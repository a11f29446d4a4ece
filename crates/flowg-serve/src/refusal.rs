//! Errors in the form of OpenAI's API.

use axum::Extension;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

/// A response keeps it as an extension, so that a route of another API can give it that API's form.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
    /// The field of the request that is at fault.
    param: Option<String>,
    /// What clients tell the cause by, where the status is not enough.
    pub(crate) code: Option<&'static str>,
}

pub(crate) type Checked<T> = Result<T, Refusal>;

pub(crate) fn json(body: &Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), param: None, code: None }
    }

    pub(crate) fn bad(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn failed(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// A 400 whose message starts with the name of a field.
    pub(crate) fn of_field(name: &str, fault: impl std::fmt::Display) -> Self {
        let name = format!("{name:.100}");
        Self { param: Some(name.clone()), ..Self::bad(format!("{name:?} {fault}")) }
    }

    pub(crate) fn unknown_model(message: impl ToString) -> Self {
        Self { param: Some("model".into()), code: Some("model_not_found"), ..Self::new(StatusCode::NOT_FOUND, message) }
    }

    pub(crate) fn body(&self) -> Value {
        let (kind, code) = match self.status {
            StatusCode::UNAUTHORIZED => ("authentication_error", Some("invalid_api_key")),
            StatusCode::TOO_MANY_REQUESTS => ("rate_limit_error", Some("rate_limit_exceeded")),
            status if status.is_server_error() => ("server_error", None),
            _ => ("invalid_request_error", self.code),
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": code}})
    }
}

impl From<flowg_llm::Error> for Refusal {
    fn from(cause: flowg_llm::Error) -> Self {
        let code = matches!(cause, flowg_llm::Error::TooLong { .. }).then_some("context_length_exceeded");
        Self { code, ..Self::bad(cause) }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let retry = (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(RETRY_AFTER, "1")]);
        let body = json(&self.body());
        (self.status, retry, Extension(self), body).into_response()
    }
}
