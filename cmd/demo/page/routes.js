// Draws the routes. A budget that all of them spend from stands once, above them.

import { drawBudget } from "./budget.js";
import { byID, fromTemplate, setText } from "./dom.js";
import { text } from "./text.js";

const nameOf = ({ method, path }) => `${method} ${path}`;

// buildRoutes makes the elements for a profile, and drawRoutes fills them.
export function buildRoutes({ routes }) {
  const common = routes[0].policies.filter((policy) => routes.every((route) => route.policies.includes(policy)));
  byID("common").hidden = common.length === 0;
  buildBudgets(byID("common"), common);
  byID("routes").replaceChildren(
    ...routes.map(({ method, path, policies }, position) => {
      const row = fromTemplate("route");
      row.dataset.position = position;
      row.querySelector(".method").textContent = method;
      row.querySelector(".path").textContent = path;
      const id = (row.querySelector("code").id = `route-${position}`);
      for (const button of row.querySelectorAll("button")) button.setAttribute("aria-describedby", id);
      buildBudgets(row, policies.filter((policy) => !common.includes(policy)));
      return row;
    }),
  );
}

function buildBudgets(parent, policies) {
  parent.querySelector(".budgets").replaceChildren(
    ...policies.map((policy) => {
      const element = fromTemplate("budget");
      element.dataset.policy = policy;
      return element;
    }),
  );
}

export function drawRoutes({ overview: { routes, budgets, blocked }, readAt, traffic }) {
  const drawBudgets = (parent, otherRoutes) => {
    for (const element of parent.querySelectorAll(".budget")) {
      const { policy } = element.dataset;
      const sharedWith = otherRoutes.filter((route) => route.policies.includes(policy)).map(nameOf);
      drawBudget(element, budgets.find((budget) => budget.policy === policy), { age: performance.now() - readAt, blocked, sharedWith });
    }
  };
  drawBudgets(byID("common"), []);
  routes.forEach((route, position) => {
    const row = byID("routes").children[position];
    setText(row.querySelector(".send"), text.send);
    setText(row.querySelector(".flood"), traffic.floods(position) ? text.stop : text.flood(route.flood));
    drawBudgets(row, routes.toSpliced(position, 1));
  });
}
