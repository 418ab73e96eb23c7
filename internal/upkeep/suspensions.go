package upkeep

import "github.com/pglimit/pglimit/internal/core"

// logSuspensions logs each policy that has been suspended, or is enforced again, since the last call.
// Replies to requests tell of it first, but no request may wait for the log handler.
func (u *Upkeep) logSuspensions(now map[string]core.Time) {
	for name, until := range now {
		switch before, was := u.suspended[name]; {
		case was && before == until:
		case until == 0:
			u.Logger.Warn("pglimit: a policy is suspended, and denies nothing", "policy", name)
		default:
			u.Logger.Warn("pglimit: a policy is suspended, and denies nothing", "policy", name, "until", until.UTC())
		}
	}
	for name := range u.suspended {
		if _, is := now[name]; !is {
			u.Logger.Info("pglimit: a policy's suspension has ended", "policy", name)
		}
	}
	u.suspended = now
}
