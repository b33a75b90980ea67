//! Draws the list of a daemon's services, and that of a cluster's members.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};
use tearless_daemon::status::{ClusterReport, MemberReport, ServiceReport, State};

use super::graphs::{put, rule, short};
use super::history::{History, Measure};

pub fn color(state: State) -> Color {
    match state {
        State::Reachable => Color::Green,
        State::Degraded => Color::Yellow,
        State::Down => Color::Red,
    }
}

/// Draws as many `services` as fit, with the `chosen` one among them.
pub fn draw_services(
    buffer: &mut Buffer,
    area: Rect,
    services: &[(&ServiceReport, &History)],
    chosen: usize,
) {
    let title = format!("Service {} of {}", chosen + 1, services.len());
    rule(buffer, area, &title, "");
    let row = |name: &str, [state, limit, arrived, served]: [&str; 4]| {
        let width = usize::from(area.width).saturating_sub(40);
        // A directory's own name is at its end.
        let name: String = name.chars().skip(name.chars().count().saturating_sub(width)).collect();
        format!("{name:width$} {state:<9} {limit:<7} {arrived:>10} {served:>8}")
    };
    let heading = row("", ["state", "limit", "requests/s", "served/s"]);
    let heading = format!(" {}", heading.trim_start());
    let start = area.width.saturating_sub(heading.len() as u16);
    put(buffer, area, (start, 0), &heading, Style::new().dim());

    let room = usize::from(area.height.saturating_sub(1)).max(1);
    let shown = services.iter().enumerate().skip(chosen / room * room);
    for (line, (index, (service, history))) in (1..area.height).zip(shown) {
        let name =
            format!("{:.8}… {}", service.address, service.directory.as_deref().unwrap_or(""));
        let limit = service.limit.as_ref().map_or("-", |limit| limit.kind.as_str());
        let [arrived, served] =
            [Measure::Arrived, Measure::Served].map(|it| short(history.latest(it)));
        let text = row(&name, [&service.state.to_string(), limit, &arrived, &served]);
        let style = Style::new().fg(color(service.state));
        let (mark, style) = if index == chosen { ('>', style.bold()) } else { (' ', style) };
        put(buffer, area, (0, line), &format!("{mark} {text}"), style);
    }
}

/// Draws the cluster's totals, and one `page` of its members. Those in trouble come first.
pub fn draw_members(
    buffer: &mut Buffer,
    area: Rect,
    cluster: &ClusterReport,
    history: &History,
    page: usize,
) {
    let is_serving = |member: &MemberReport| member.health == "serving";
    let mut members: Vec<_> = cluster.members.iter().collect();
    members.sort_by_key(|member| (is_serving(member), member.limit.is_none()));
    let room = usize::from(area.height.saturating_sub(2)).max(1);
    let pages = members.len().div_ceil(room).max(1);
    let page = page % pages;

    let row = |[name, health, limit, connected, waiting, launched, effort]: [&str; 7]| {
        format!(
            "{name:<16}{health:<23}{limit:<8}{connected:>8}{waiting:>8}{launched:>10}{effort:>7}"
        )
    };
    let load = |members: &[&MemberReport]| {
        let sum = |count: fn(&MemberReport) -> usize| {
            short(Some(members.iter().map(|member| count(member) as f32).sum()))
        };
        let rates = members.iter().filter_map(|member| history.member_rate(&member.id));
        let effort = members.iter().map(|member| member.suggested_effort as f32).reduce(f32::max);
        let launched = short(rates.reduce(|sum, rate| sum + rate));
        [sum(|it| it.open_circuits), sum(|it| it.queued_requests), launched, short(effort)]
    };

    rule(buffer, area, "Cluster", "");
    let heading = row(["", "health", "limit", "visitors", "waiting", "launch/s", "effort"]);
    put(buffer, area, (15, 0), &format!(" {} ", heading.trim_start()), Style::new().dim());
    let serving = members.iter().filter(|member| is_serving(member)).count();
    let serving = format!("{serving} of {} serving", members.len());
    let name = if pages > 1 { format!("all (m: {}/{pages})", page + 1) } else { "all".into() };
    let [connected, waiting, launched, effort] = load(&members);
    let totals = row([&name, &serving, "", &connected, &waiting, &launched, &effort]);
    put(buffer, area, (0, 1), &totals, Style::new().bold());

    for (line, member) in (2..area.height).zip(members.iter().skip(page * room)) {
        let name = format!("{:.8}{}", member.id, if member.is_self { " (this)" } else { "" });
        let mut health = member.health.replace('_', " ");
        if member.is_publisher && is_serving(member) {
            health += ", publishes";
        }
        let limit = member.limit.as_deref().unwrap_or("-");
        let [connected, waiting, launched, effort] = load(&[*member]);
        let text = row([&name, &health, limit, &connected, &waiting, &launched, &effort]);
        let state = match (is_serving(member), &member.limit) {
            (false, _) => State::Down,
            (true, Some(_)) => State::Degraded,
            (true, None) => State::Reachable,
        };
        put(buffer, area, (0, line), &text, Style::new().fg(color(state)));
    }
}
