// Draws the SQL lines, and copies them.

import { byID, setOptions, setText } from "./dom.js";
import { text } from "./text.js";
import { sleep } from "./util.js";

export function buildStatements({ budgets }) {
  setOptions(byID("sql-policy"), budgets.map((budget) => budget.policy));
  byID("statements").hidden = false;
}

export function choosePolicy(policy) {
  byID("sql-policy").value = policy;
}

export function drawStatements({ budgets, plan, blocked, by_workspace, block_sql }) {
  const { enforced, sql } = budgets.find((budget) => budget.policy === byID("sql-policy").value);
  byID("sql").parentElement.hidden = !sql;
  setText(byID("sql-purpose"), !enforced ? text.resume : plan ? text.raisePlan(plan) : text.raise);
  setText(byID("sql"), sql);
  setText(byID("block-purpose"), by_workspace ? text.unblockWorkspace : blocked ? text.unblock : text.block);
  setText(byID("block-sql"), block_sql);
}

export async function copyStatement(button) {
  const line = byID(button.dataset.copies);
  getSelection().selectAllChildren(line);
  try {
    await navigator.clipboard.writeText(line.textContent);
    button.textContent = text.copied;
  } catch {
    // Without HTTPS or localhost there is no clipboard, and the selection serves.
    button.textContent = text.selected;
  }
  await sleep(1500);
  button.textContent = text.copy;
}
