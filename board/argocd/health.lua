-- Tells Argo CD the health of an OSUpgrade. slotup's docs/osupgrade.md says how to install it.
-- It calls no function, because Argo CD turns Lua's standard libraries off by default.

---@class Condition
---@field type "Ready"|"Reconciling"|"Stalled"
---@field status "True"|"False"|"Unknown"
---@field message? string
---@field observedGeneration? integer This is missing until a node has written the status.

---@class OSUpgrade
---@field metadata {generation?: integer}
---@field spec {paused?: boolean}
---@field status? {conditions?: Condition[]}

---@class Health
---@field status "Healthy"|"Degraded"|"Suspended"|"Progressing"
---@field message string

---@type OSUpgrade
local upgrade = obj
local conditions = upgrade.status and upgrade.status.conditions or {}

---@type Health
local health = { status = "Progressing", message = "no node has reported" }
if upgrade.spec.paused then
    health.status = "Suspended"
end

for index = 1, #conditions do
    local condition = conditions[index]
    if condition.status == "True" then
        health.message = condition.message or ""
        local generation = condition.observedGeneration
        if generation and generation ~= upgrade.metadata.generation then
            health.message = "no node has reported since the spec changed; before that: " .. health.message
        elseif generation and condition.type == "Ready" then
            health.status = "Healthy"
        elseif generation and condition.type == "Stalled" then
            health.status = "Degraded"
        end
    end
end

return health
