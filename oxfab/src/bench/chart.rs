//! Draws each case as our cost within a bar that stands for stock's.

use super::protocol::Side;
use super::report::{Metric, Report, Row, number};

const WIDTH: usize = 800;
const LINE: usize = 20;
const BAR_START: usize = 250;
/// The length of stock's bar. Ours may pass it by a quarter.
const BAR: f64 = 280.0;
const STYLE: &str = "text{font:12px sans-serif;fill:#24292f}.heading{font-weight:bold;font-size:13px}\
                     .end{text-anchor:end}.ours{fill:#c8501e}.stock{fill:#d0d7de}";

fn text(x: usize, y: usize, class: &str, content: &str) -> String {
    let content = content.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x=\"{x}\" y=\"{y}\" class=\"{class}\">{content}</text>\n")
}

fn bar(x: usize, y: usize, class: &str, width: f64) -> String {
    format!("<rect x=\"{x}\" y=\"{}\" width=\"{width:.1}\" height=\"14\" class=\"{class}\"/>\n", y - 11)
}

fn draw_row(row: &Row, y: usize) -> Option<String> {
    let ratio = row.ratio()?;
    let value = |side| {
        let total = row.figure(side).map_or(0.0, |figure| figure.total);
        match row.metric {
            Metric::Bytes if total >= 1e6 => format!("{} MB", number(total / 1e6)),
            _ => number(total),
        }
    };
    let parts = [
        text(BAR_START - 10, y, "end", &row.case),
        bar(BAR_START, y, "stock", BAR),
        bar(BAR_START, y, "ours", BAR * ratio.min(1.25)),
        text(WIDTH - 140, y, "end", &value(Side::Ours)),
        text(WIDTH - 70, y, "end", &value(Side::Stock)),
        text(WIDTH - 20, y, "end", &format!("{ratio:.2}")),
    ];
    Some(parts.concat())
}

pub fn draw(report: &Report) -> String {
    let mut y = LINE + 4;
    let mut body = [
        bar(20, y, "ours", 14.0),
        text(40, y, "", "oxfab"),
        bar(95, y, "stock", 14.0),
        text(115, y, "", &format!("stock libfabric {}", report.libfabric)),
        text(WIDTH - 20, y, "end", &format!("Shorter is better. {}, {}", report.cpu, report.device)),
    ]
    .concat();
    for (heading, mut rows) in report.tables() {
        rows.retain(|row| row.ratio().is_some());
        if rows.is_empty() {
            continue;
        }
        y += LINE * 3 / 2;
        body += &text(20, y, "heading", &heading);
        for (margin, title) in [(140, "oxfab"), (70, "stock"), (20, "ratio")] {
            body += &text(WIDTH - margin, y, "heading end", title);
        }
        for row in rows {
            y += LINE;
            body.extend(draw_row(row, y));
        }
    }
    let height = y + LINE;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" viewBox=\"0 0 {WIDTH} {height}\">\n\
         <style>{STYLE}</style>\n<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{body}</svg>\n"
    )
}
