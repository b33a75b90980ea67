//! Hands the settings that bear on links to the layer that dials them, at the start and whenever they
//! change (<https://spec.torproject.org/tor-spec/channels.html>).

use tearless_channel::link::DialRules;
use tearless_dir::View;
use tearless_proto::Params;
use tearless_proto::link::{Padding, PaddingLevel};

use super::Network;
use crate::Config;

/// tor's name for the directory in which transports keep their files.
const TRANSPORT_STATE: &str = "pt_state";

impl Config {
    /// Which first hops may be dialled, and how.
    pub(crate) fn dial_rules(&self) -> DialRules {
        DialRules {
            families: self.families,
            reach: self.reach.clone(),
            bridges: self.bridges.routes(),
            padding: self.padding,
            transport_state: self.data_directory.join(TRANSPORT_STATE),
        }
    }
}

impl Network {
    /// Makes the links follow `config`. Those that break it have ended when this returns.
    pub(super) fn reconfigure_links(&self, config: &Config) {
        let context = &self.0.context;
        let padding_before = context.rules().padding;
        self.0.links.reconfigure(config.dial_rules());
        context.reading.set(config.bandwidth);
        context.writing.set(config.bandwidth);
        // tor pads more on an open link when it is told to, but never less. The guard would notice.
        if config.padding == PaddingLevel::Normal && padding_before != PaddingLevel::Normal {
            let view = self.0.directory.latest();
            let defaults = Params::default();
            let params = view.as_deref().map_or(&defaults, View::params);
            self.0.links.pad_open_links(Padding::new(config.padding, params));
        }
    }
}
