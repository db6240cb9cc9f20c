// The plan: a row for each step, with stock MLX's figures for the same work.

// The same grid lays out the titles and every row.
function costFields(ours, stock) {
  return Object.fromEntries(
    COSTS.flatMap((cost) => [
      [`cost ${cost.name}`, ours(cost)],
      [`cost stock stock-${cost.name}`, stock(cost)],
    ]),
  );
}

const costTitles = () =>
  costFields(
    ({ name }) => name,
    ({ name }) => (stockTotals.seconds ? `stock ${name}` : ""),
  );

const costTexts = (item) =>
  costFields(
    (cost) => costText(item, cost),
    (cost) => costText(item.stock, cost),
  );

function costText(figures, { key, format }) {
  return figures?.[key] ? format(figures[key]) : "";
}

class PlanView {
  level = PLAN;
  heading = "The plan";
  cells = steps.map((item, row) => ({ item, level: PLAN, row }));
  rows = this.cells.map((cell) => [cell]);
  overview = planDetails;

  columns() {
    const titles = {
      number: "#",
      where: "layer",
      title: "step",
      result: "result",
      variant: "variant",
      work: "work",
    };
    return element("div", "step", fieldElements({ ...titles, ...costTitles() }));
  }

  rowElements(first, last, adopt) {
    return this.cells.slice(first, last).map((cell) => {
      const step = cell.item;
      const className = `step ${step.launches ? `by-${step.kind}` : "idle"}`;
      const made = element("div", className, fieldElements(this.fields(step)));
      made.title = `${step.ops.join(" ")}\n${step.reason}`;
      return adopt(cell, made);
    });
  }

  fields(step) {
    return {
      number: `${step.index + 1}`,
      where: whereText(step),
      title: step.title,
      result: step.results.at(-1),
      variant: step.variant,
      work: step.flops ? inFlops(step.flops) : "",
      ...costTexts(step),
    };
  }
}
