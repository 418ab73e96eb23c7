export const number = (n) => n.toLocaleString("en");

export const sleep = (millis) => new Promise((resolve) => setTimeout(resolve, millis));
