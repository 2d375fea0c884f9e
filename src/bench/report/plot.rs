//! Line plots with two logarithmic axes, in SVG.

use super::html::escape;

const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 380.0;
const LEFT: f64 = 80.0;
const RIGHT: f64 = WIDTH - 50.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = HEIGHT - 52.0;
/// Okabe and Ito's, which stay apart for colour-blind readers.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];
/// The room that a label of the lower axis needs.
const LABEL_WIDTH: f64 = 70.0;
const DASHES: [&str; 4] = ["none", "8 4", "2 4", "10 4 2 4"];

pub struct Line {
    pub name: String,
    /// Lines of one style have the same dashes. Colours repeat with other dashes.
    pub colour: usize,
    pub style: usize,
    pub points: Vec<[f64; 2]>,
}

#[derive(Clone, Copy)]
pub struct Axis {
    pub title: &'static str,
    pub show: fn(f64) -> String,
}

pub struct Plot {
    pub title: &'static str,
    pub axes: [Axis; 2],
    pub lines: Vec<Line>,
    /// Whether each point is a measurement, to be marked on its line and on the lower axis.
    pub dots: bool,
}

impl Line {
    fn colour(&self) -> &'static str {
        COLOURS[self.colour % COLOURS.len()]
    }

    fn stroke(&self) -> String {
        let dashes = DASHES[(self.style + self.colour / COLOURS.len()) % DASHES.len()];
        format!(r#"fill="none" stroke-width="2" stroke="{}" stroke-dasharray="{dashes}""#, self.colour())
    }
}

fn exponent(value: f64) -> f64 {
    value.max(1.0).log10()
}

impl Plot {
    fn values(&self, axis: usize) -> impl Iterator<Item = f64> {
        self.lines.iter().flat_map(|line| &line.points).map(move |point| point[axis])
    }

    /// The lowest and the highest exponent of an axis.
    fn range(&self, axis: usize) -> [f64; 2] {
        // A logarithm of an exact power may be off in its last bit.
        const SLACK: f64 = 1e-9;
        let [least, most] = [f64::min, f64::max].map(|pick| self.values(axis).reduce(pick).map_or(0.0, exponent));
        if axis == 0 && self.dots && least < most {
            let margin = (most - least) / 40.0;
            return [least - margin, most + margin];
        }
        let low = (least + SLACK).floor();
        [low, (most - SLACK).ceil().max(low + 1.0)]
    }

    pub fn to_html(&self) -> String {
        let (ranges, [across, up], title) = ([self.range(0), self.range(1)], self.axes, self.title);
        let place = |axis: usize, value: f64| {
            let ([low, high], [from, to]) = (ranges[axis], [[LEFT, RIGHT], [BOTTOM, TOP]][axis]);
            (10.0 * (from + (to - from) * (exponent(value) - low) / (high - low))).round() / 10.0
        };
        let powers = |axis: usize| (ranges[axis][0] as i32..=ranges[axis][1] as i32).map(|power| 10f64.powi(power));
        let mut marks = if self.dots { Vec::from_iter(self.values(0)) } else { powers(0).collect() };
        marks.sort_by(f64::total_cmp);
        marks.dedup_by(|later, kept| place(0, *later) - place(0, *kept) < LABEL_WIDTH);
        let label = |x: f64, y: f64, anchor: &str, text: &str| {
            format!(r#"<text x="{x}" y="{y}" text-anchor="{anchor}">{}</text>"#, escape(text))
        };

        let mut svg = String::new();
        for (x, text) in marks.into_iter().map(|value| (place(0, value), (across.show)(value))) {
            svg += &format!(r#"<path class="grid" d="M{x} {TOP}V{BOTTOM}"/>"#);
            svg += &label(x, BOTTOM + 20.0, "middle", &text);
        }
        let steps = powers(1).flat_map(|power| [1.0, 2.0, 5.0].map(|step| power * step));
        let (top, roomy) = (10f64.powf(ranges[1][1]), ranges[1][1] - ranges[1][0] <= 4.0);
        for value in steps.step_by(if roomy { 1 } else { 3 }).filter(|value| *value < 1.5 * top) {
            svg += &format!(r#"<path class="grid" d="M{LEFT} {}H{RIGHT}"/>"#, place(1, value));
            svg += &label(LEFT - 8.0, place(1, value) + 4.0, "end", &(up.show)(value));
        }
        svg += &label((LEFT + RIGHT) / 2.0, HEIGHT - 8.0, "middle", across.title);
        svg += &format!(r#"<g transform="rotate(-90)">{}</g>"#, label(-(TOP + BOTTOM) / 2.0, 14.0, "middle", up.title));

        let mut legend = String::new();
        for line in &self.lines {
            let (name, stroke, colour) = (escape(&line.name), line.stroke(), line.colour());
            let points =
                String::from_iter(line.points.iter().map(|&[x, y]| format!("{},{} ", place(0, x), place(1, y))));
            svg += &format!(r#"<polyline {stroke} points="{points}"><title>{name}</title></polyline>"#);
            for &[x, y] in line.points.iter().filter(|_| self.dots) {
                let (tip, x, y) = (format!("{name}, {}: {}", (across.show)(x), (up.show)(y)), place(0, x), place(1, y));
                svg += &format!(r#"<circle cx="{x}" cy="{y}" r="4" fill="{colour}"><title>{tip}</title></circle>"#);
            }
            legend += &format!(r#"<li><svg width="30" height="10"><path d="M0 5H30" {stroke}/></svg> {name}</li>"#);
        }
        format!(
            "<h2>{title}</h2>\n<div class=\"scroll\">\
             <svg viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"{title}\">{svg}</svg></div>\n\
             <ul class=\"legend\">{legend}</ul>\n"
        )
    }
}
