//! An onion site on the public Tor network, whose members get passes when they log in. With those
//! they go ahead of a flood. Run it with `PASSWORD=... cargo run -p tearless-onion --example site`.

use std::collections::HashMap;
use std::path::Path;

use axum::extract::{ConnectInfo, Form, State};
use axum::{Router, http::StatusCode, response::Html, routing::get};
use subtle::ConstantTimeEq;
use tearless_onion::{Circuit, Config, ServiceConfig, Tor};

const FORM: &str = r#"<form method="post"><input type="password" name="password"></form>"#;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let password = std::env::var("PASSWORD").unwrap_or_default();
    anyhow::ensure!(!password.is_empty(), "put the site's password in PASSWORD");
    serve(Tor::new(Config::new("site-data"))?, Path::new("site-data/keys"), password).await
}

/// Hosts the site, with its keys in `keys`.
pub async fn serve(tor: Tor, keys: &Path, password: String) -> anyhow::Result<()> {
    let service = tor.host(ServiceConfig::new(keys).granting_passes())?;
    println!("http://{}", service.hostname());
    let site = Router::new().route("/", get(Html(FORM)).post(log_in)).with_state(password);
    Ok(axum::serve(service, site.into_make_service_with_connect_info::<Circuit>()).await?)
}

async fn log_in(
    State(password): State<String>,
    ConnectInfo(circuit): ConnectInfo<Circuit>,
    Form(form): Form<HashMap<String, String>>,
) -> Result<&'static str, StatusCode> {
    if !form.get("password").is_some_and(|it| it.as_bytes().ct_eq(password.as_bytes()).into()) {
        return Err(StatusCode::FORBIDDEN);
    }
    circuit.grant_passes(30).map_err(|_| StatusCode::TOO_MANY_REQUESTS)?;
    Ok("Welcome. You have 30 passes.")
}
