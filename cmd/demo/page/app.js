// Ties the controls to the session, and keeps the page drawn.

import { drawChart } from "./chart.js";
import { byID, setOptions, setText } from "./dom.js";
import { drawResponse } from "./response.js";
import { buildRoutes, drawRoutes } from "./routes.js";
import { askForKey, session, sync } from "./session.js";
import { buildStatements, choosePolicy, copyStatement, drawStatements } from "./statements.js";
import { recall, remember } from "./storage.js";
import { setLanguage, text } from "./text.js";
import { sleep } from "./util.js";

let builtFor; // the profile's routes and plans that the elements were made for
let syncNow = () => {};

function draw() {
  const { overview, reachable, restart, traffic } = session;
  document.body.classList.toggle("stale", !reachable);
  setText(byID("problem"), problem());
  setText(byID("notice"), reachable && restart ? text.restarted[restart](overview.profile) : "");
  setText(byID("source"), !reachable ? text.stale : overview?.degraded ? text.fromMemory : text.fromDatabase);
  setText(byID("key-problem"), session.keyProblem);
  drawChart();
  drawResponse(traffic?.lastReply);
  if (overview) drawOverview(overview);
}

function problem() {
  if (!session.reachable) return text.unreachable;
  if (session.overview?.degraded) return text.databaseDown;
  return session.overview?.blocked ? text.keyBlocked : "";
}

function drawOverview(overview) {
  const { routes, plans = [] } = overview;
  const layout = JSON.stringify([routes.map(({ method, path, policies }) => [method, path, policies]), plans]);
  if (builtFor !== layout) {
    builtFor = layout;
    buildRoutes(overview);
    buildStatements(overview);
    setOptions(byID("plan"), plans);
    byID("plan").value = overview.plan;
    byID("plan-field").hidden = plans.length === 0;
  }
  setText(byID("profile"), overview.profile);
  setText(byID("current-key"), overview.key);
  setText(byID("current-plan"), overview.plan ?? "");
  drawRoutes(session);
  drawStatements(overview);
}

// watch also shows what others do: curl, another instance, an edit in psql.
async function watch() {
  for (;;) {
    const woken = new Promise((resolve) => (syncNow = resolve));
    if (!document.hidden) await sync();
    draw();
    await Promise.race([woken, sleep(session.traffic?.flooding ? 200 : 1000)]);
  }
}

async function useRoute({ target, detail }) {
  const floods = target.matches(".flood");
  // The second click of a double click would stop the flood that the first began.
  if (!target.matches("button") || (floods && detail > 1)) return;
  const position = Number(target.closest("li").dataset.position);
  const route = session.overview.routes[position];
  session.restart = undefined;
  choosePolicy(route.policies[0]);
  const sent = floods ? session.traffic.toggleFlood(position, route) : session.traffic.send(route);
  draw();
  await sent;
  syncNow();
  draw();
  byID("announcement").textContent = byID("status").textContent;
}

byID("routes").addEventListener("click", useRoute);
byID("routes").addEventListener("keydown", (event) => {
  // So would an Enter key that is held down.
  if (event.repeat && event.key === "Enter" && event.target.matches(".flood")) event.preventDefault();
});
byID("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  askForKey(Object.fromEntries(new FormData(event.target)));
  syncNow();
});
byID("sql-policy").addEventListener("change", draw);
for (const button of document.querySelectorAll("[data-copies]")) {
  button.addEventListener("click", () => copyStatement(button));
}
byID("language").addEventListener("click", () => {
  setLanguage(text.other);
  remember("language", text.code);
  draw();
});
document.addEventListener("visibilitychange", () => syncNow());

byID("key-id").value = session.fields.id;
byID("workspace").value = session.fields.workspace;
setLanguage(recall("language") ?? new Intl.Locale(navigator.language).language);
draw();
setInterval(draw, 200);
watch();
