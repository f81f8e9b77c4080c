"""Reads a job's report as a reader would: its sections' text, and what its pictures show."""

import re
from collections import Counter
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np

from rollq.workers.lifecycle.report.page import render_report

VOID = {"meta", "br"}


class Page(HTMLParser):
    """A report as a tree of elements."""

    def __init__(self, html):
        super().__init__()
        self._builder = TreeBuilder()
        self.feed(html.strip())
        self.root = self._builder.close()

    def handle_starttag(self, tag, attributes):
        self._builder.start(tag, dict(attributes))
        if tag in VOID:
            self._builder.end(tag)

    def handle_endtag(self, tag):
        assert self._builder.end(tag).tag == tag

    def handle_data(self, data):
        self._builder.data(data)

    def part(self, name):
        return self.root.find(f".//*[@id='{name}']")

    @property
    def sections(self):
        return [section.get("id") for section in self.root.iter("section")]

    @property
    def header(self):
        return text(self.root.find(".//header"))

    def bars(self, name):
        """Returns how many rollouts a histogram has of each value, by its bars' own words."""
        words = [title.text for title in self.part(name).findall("rect/title")]
        pairs = [re.fullmatch(r"(\S+): (\d+) rollouts?", one).groups() for one in words]
        return Counter({float(value): int(count) for value, count in pairs})

    def curve(self, metric):
        """Returns a curve's steps and values, as its picture's axes give them."""
        for svg in self.part("curves").iter("svg"):
            for line in svg.findall("g"):
                if line.find("title").text == metric:
                    points = [pair.split(",") for pair in line[1].get("points").split()]
                    xs, ys = np.array(points, dtype=float).T
                    return on_axis(svg, "across", xs), on_axis(svg, "up", ys)
        return None

    def groups(self, name="groups"):
        """Returns each group's element by why it is shown."""
        return {one.find("summary/b").text: one for one in self.part(name).iter("details")}


def page_of(finished):
    return Page(render_report(finished.job_store, finished.state, finished.state.published_step))


def on_axis(svg, axis, places):
    """Turns places in a picture into values, by the labels on one of its axes."""
    ticks = svg.findall(f"text[@class='tick {axis}']")
    known = [float(tick.get("x" if axis == "across" else "y")) for tick in ticks]
    return np.polyval(np.polyfit(known, [float(tick.text) for tick in ticks], 1), places)


def text(element):
    return " ".join("".join(element.itertext()).split())


def passages(element):
    """Returns the label and the text of each passage that is directly within an element."""
    return [(one.findtext("b", ""), one.findtext("p")) for one in element.findall("div")]


def rollouts_in(group):
    """Returns a group's rows, each with its cells by their headings."""
    headings, *rows = group.iter("tr")
    names = [heading.text for heading in headings]
    return [dict(zip(names, row, strict=True)) for row in rows]
