package main

// scenarios run in this order. Those that write the most come last.
var scenarios = []scenario{
	mainScenario, policiesScenario, shapesScenario, floodScenario, instancesScenario, distanceScenario, httpScenario,
	idempotencyScenario, walScenario, costScenario, sweeperScenario, keysScenario, overridesScenario,
}
