package main

// scenarios run in this order. Those that write the most come last.
var scenarios = []scenario{
	mainScenario, prefetchScenario, crowdScenario, shapesScenario, sqlScenario, costScenario, coreScenario,
	floodScenario, distanceScenario, httpScenario, idempotencyScenario, plansScenario, keysScenario,
}
