-- A wrk script: each request carries a random one of args[1] keys, which belong to args[2] workspaces.
local requests = {}

function init(args)
  for i = 1, tonumber(args[1]) do
    requests[i] = wrk.format(nil, nil, {
      ["X-API-Key"] = string.format("key_%08d", i - 1),
      ["X-Workspace"] = string.format("ws_%08d", (i - 1) % tonumber(args[2])),
    })
  end
end

function request()
  return requests[math.random(#requests)]
end

function done(summary, latency)
  local e = summary.errors
  io.write(string.format("result %d %d %d %d %d\n", summary.requests, summary.duration,
    latency:percentile(50), latency:percentile(99), e.connect + e.read + e.write + e.status + e.timeout))
end
